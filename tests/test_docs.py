import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_performance_page_is_generated_from_the_committed_results():
    script = runpy.run_path(str(ROOT / "benchmarks/write_docs.py"))
    page = script["page"](script["load"]())
    assert (ROOT / "docs/performance.md").read_text() == page, "run `make docs`"
