"""`ebbtide bench sglang`: what the SGLang adapter runs, beside the kernels that it replaces."""

from rich.progress import Progress

from ebbtide.bench import render, time_shapes
from ebbtide.bench.sglang import shapes
from ebbtide.cli import output
from ebbtide.harness.reports import CommandError, Report, installed_version

GIB_NEEDED = 24


def sglang(as_json: bool) -> None:
    def compare(progress: Progress) -> Report:
        if not installed_version("sglang"):
            raise CommandError("SGLang isn't installed; the `sglang` extra brings it")
        from ebbtide.bench.sglang.measure import measure

        report = time_shapes(shapes.all_shapes(), measure, GIB_NEEDED, progress)
        report["versions"]["sglang"] = installed_version("sglang")
        return report

    output.run(compare, render, as_json)
