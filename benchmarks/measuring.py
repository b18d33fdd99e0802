"""Utilities for the benchmarks: the examples, timing, CPU affinity and Markdown tables."""

import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jagslite import resources
from jagslite.data import load

Result = TypeVar("Result")


class Example(NamedTuple):
    directory: Path

    @property
    def text(self) -> str:
        return (self.directory / "model.bug").read_text(encoding="utf-8")

    @property
    def data(self) -> dict[str, Any]:
        return load(self.directory / "data.R").values

    @property
    def details(self) -> dict[str, Any]:
        return dict(json.loads((self.directory / "example.json").read_text(encoding="utf-8")))

    @property
    def monitor(self) -> list[str]:
        return list(self.details["monitor"])


def find_examples() -> dict[str, Example]:
    paths = sorted(resources.folder("models").glob("*/example.json"))
    return {path.parent.name: Example(path.parent) for path in paths}


def measure_time(action: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `action` and its wall-clock time in seconds."""
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def use_one_core() -> bool:
    """Pin this process, its threads and its children to one core; return whether that worked."""
    if not hasattr(os, "sched_setaffinity"):
        return False
    core = {max(os.sched_getaffinity(0))}
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), core)
    return True


def print_heading(*cells: str) -> None:
    print_row(cells)
    print_row(["---", *["---:"] * (len(cells) - 1)])


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def format_number(value: float) -> str:
    """Format `value` with three significant digits and no exponent."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
