import json
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_performance_page_is_generated_from_the_committed_results():
    page = runpy.run_path(str(ROOT / "benchmarks/write_docs.py"))["page"]
    results = json.loads((ROOT / "benchmarks/bench.json").read_text())
    assert (ROOT / "docs/performance.md").read_text() == page(results), "run `make docs`"
