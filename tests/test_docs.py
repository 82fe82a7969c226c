import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_performance_page_is_generated_from_the_committed_results():
    script = runpy.run_path(str(ROOT / "benchmarks/write_docs.py"))
    page = script["page"](script["load"]())
    assert (ROOT / "docs/performance.md").read_text() == page, "run `make docs`"


def test_the_serving_page_is_generated_from_the_committed_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = runpy.run_path(str(ROOT / "benchmarks/serving.py"))
    page = script["page"](script["read"](script["PUBLISHED"]))
    assert (ROOT / "docs/serving.md").read_text() == page, "run `make docs`"


def test_every_link_has_a_target():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in anchors, (page.name, file, anchor)


def test_serving_points_are_judged_against_every_peer(tmp_path):
    def run(*points):
        common = {"concurrency": 1, "median_ttft_ms": 9, "median_tpot_ms": 1}
        chat = [common | {"output_throughput": rate, "p99_tpot_ms": tail} for rate, tail in points]
        return {"cache_tokens": 1000, "start_seconds": 30, "loads": {"chat": chat}}

    runs = {
        "ebbtide": run((100, 2), (100, 2), (100, 2), (100, 3)),
        "vLLM": run((100.5, 2), (100.5, 2), (90, 2), (50, 2)),
        "ReplaySSM": run((80, 1), (80, 2), (102, 2), (40, 9)),
    }
    report = {"shape": "9b", "scenario": "mtp", "gpu": "H100", "loads": {"chat": {}}, "runs": runs}
    (tmp_path / "report").write_text(json.dumps(report))
    command = [sys.executable, ROOT / "benchmarks/serving.py", "plot.svg", "report"]
    page = subprocess.check_output(command, cwd=tmp_path, text=True)
    verdicts = re.findall(r"chat .*?\*\*(.*?)x.*\(\*\*(.*)x.*\| (.*) \|", page)
    assert verdicts == [
        ("1.00", "1.25", "p99, to ReplaySSM"),
        ("1.00", "1.25", ""),
        ("1.11", "0.98", "tokens/s, to ReplaySSM"),
        ("2.00", "2.50", "p99, to vLLM"),
    ]
    assert "Output tokens/s" in (tmp_path / "plot.svg").read_text()
