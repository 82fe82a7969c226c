import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _children_can_import_these_modules(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@pytest.fixture
def parity(request):
    """Runs `ebbtide parity --json`. With EBBTIDE_REPORTS set, keeps each report in that folder."""

    def run(model, *options):
        command = [sys.executable, "-m", "ebbtide", "parity", "--json", "--model", model, *options]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode in (0, 1), done.stderr.decode()
        assert done.stdout, done.stderr.decode()
        report = json.loads(done.stdout)
        assert report["passed"] == (done.returncode == 0)
        if folder := os.environ.get("EBBTIDE_REPORTS"):
            Path(folder, f"{request.node.name}.json").write_bytes(done.stdout)
        return report

    return run
