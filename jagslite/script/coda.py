"""CODA files, as JAGS writes them and R's coda reads them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from jagslite.jit.pointers import Floats
from jagslite.output_files import write_atomically
from jagslite.script.monitors import Monitor


def write_coda(monitors: Sequence[Monitor], build_path: Callable[[str], Path], chains: int) -> None:
    """Write the CODA files of `monitors`. Statistics pooled over chains go in files numbered 0.

    `build_path` maps a suffix such as "index.txt" to the path of that file.
    """
    for pooled, numbers in ((False, range(1, chains + 1)), (True, range(1))):
        selected = [monitor for monitor in monitors if monitor.is_pooled == pooled]
        if traces := [monitor for monitor in selected if monitor.kind == "trace"]:
            index = build_path(f"index{'0' * pooled}.txt")
            _write_traces(traces, index, [build_path(f"chain{k}.txt") for k in numbers])
        if tables := [monitor for monitor in selected if monitor.kind != "trace"]:
            rows = [row for monitor in tables for row in iterate_elements(monitor)]
            for chain, k in enumerate(numbers):
                lines = (
                    f"{name} {_format_nonfinite(f'{values[chain, 0]:g}')}\n"
                    for name, values in rows
                )
                with write_atomically(build_path(f"table{k}.txt")) as file:
                    file.write_text("".join(lines), encoding="utf-8")


def iterate_elements(monitor: Monitor) -> Iterator[tuple[str, Floats]]:
    """Yield the name and (chain, draw) values of each defined element, in column-major order."""
    trace = monitor.build_trace()
    order = np.arange(trace.columns.shape[2]).reshape(trace.extents).ravel(order="F")
    order = order[np.isin(order, trace.defined_indices)]
    for name, index in zip(monitor.names or trace.format_element_names(order), order, strict=False):
        yield name, trace.columns[:, :, index]


def _write_traces(monitors: Sequence[Monitor], index: Path, chains: Sequence[Path]) -> None:
    with ExitStack() as stack:
        # Every file is closed before any replaces its predecessor.
        paths = [stack.enter_context(write_atomically(path)) for path in (index, *chains)]
        index_file, *files = (stack.enter_context(p.open("w", encoding="utf-8")) for p in paths)
        line_count = 0
        for monitor in monitors:
            template = "".join(f"{iteration}  %g\n" for iteration in monitor.iterations)
            for name, values in iterate_elements(monitor):
                index_file.write(f"{name} {line_count + 1} {line_count + monitor.count}\n")
                line_count += monitor.count
                for file, draws in zip(files, values.tolist(), strict=True):
                    file.write(_format_nonfinite(template % tuple(draws)))


def _format_nonfinite(numbers: str) -> str:
    return numbers.replace("inf", "Inf").replace("nan", "NaN")
