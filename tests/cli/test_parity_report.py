"""What `ebbtide parity` prints, for two runs whose results are given."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from checkpoints import QWEN
from ebbtide.harness.expectations import Expectation
from ebbtide.parity import comparison
from ebbtide.parity.records import Run, Sample
from ebbtide_entry.command import app

KERNEL = "ebbtide::delta::step_kernel"


def parity(monkeypatch, our_error, *options):
    """Stock's error is 0.01 in every token."""

    def run(job, announce):
        announce("sampling")
        error = our_error if job.selected else 0.01
        result = Run([Sample([1], [2, 3], [-1 - error] * 2)], text_logprobs=[-2.0])
        if job.selected:
            result.kernels, result.expectations = {KERNEL: 1}, [Expectation("GDN decode", [KERNEL])]
            result.notes = ["attention: needs [an] FP8 cache"]
        else:
            result.rescored = [[-1.0] * 2] * 2
        return result

    engine = SimpleNamespace(refuse_options=list, unusable_reason=lambda config: None, run=run)
    monkeypatch.setitem(comparison.RUNNERS, "vllm", engine)
    line = ["parity", f"--model={QWEN}", "--against=stock", "--tokens=2", *options]
    return CliRunner().invoke(app, line, catch_exceptions=False)


@pytest.mark.parametrize(
    ("error", "status", "row"),
    [(0.015, 0, "mean error 0.01 0.015 1.5 2 ok"), (0.03, 1, "mean error 0.01 0.03 3 2 FAILED")],
)
def test_the_tables_and_the_exit_status(error, status, row, monkeypatch):
    result = parity(monkeypatch, error)
    lines = {" ".join(line.split()) for line in result.stdout.splitlines()}
    assert result.exit_code == status
    assert {row, f"GDN decode ok {KERNEL}", "attention: needs [an] FP8 cache"} <= lines


def test_progress_stays_out_of_the_json(monkeypatch):
    result = parity(monkeypatch, 0.01, "--json", "--max-num-seqs=4")
    assert json.loads(result.stdout)["engine_options"] == ["--max-num-seqs=4"]
    assert result.stderr.splitlines()[-2:] == ["ebbtide: sampling", "stock: sampling"]
