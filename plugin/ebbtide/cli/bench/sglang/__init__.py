"""`ebbtide bench sglang`: what the SGLang adapter runs, beside the kernels that it replaces."""

from rich.progress import Progress

from ebbtide.cli import output
from ebbtide.cli.bench import render, time_shapes
from ebbtide.cli.bench.sglang import shapes

GIB_NEEDED = 24


def sglang(as_json: bool) -> None:
    def compare(progress: Progress) -> output.Report:
        if not output.installed_version("sglang"):
            raise output.CommandError("SGLang isn't installed; the `sglang` extra brings it")
        from ebbtide.cli.bench.sglang.measure import measure

        report = time_shapes(shapes.all_shapes(), measure, GIB_NEEDED, progress)
        report["versions"]["sglang"] = output.installed_version("sglang")
        return report

    output.run(compare, render, as_json)
