"""Time the road example at the default settings: with a cold cache, a warm one, and edited."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import (
    find_examples,
    format_number,
    measure_time,
    print_heading,
    print_row,
)

_ONE_CACHED_FUNCTION = """
import numba

@numba.njit(cache=True)
def double(x):
    return 2 * x

double(1.0)
"""

_SAMPLE = """
import sys
import jagslite

text, data, *monitor = sys.argv[1:]
jagslite.sample(text, data=data, monitor=monitor, seed=1, progress=False)
"""

_EDITS = """
import statistics, time

seconds = []
for age in range(91, 112):
    edited = text.replace("90", str(age))
    start = time.perf_counter()
    jagslite.sample(edited, data=data, monitor=monitor, seed=1, progress=False)
    seconds.append(time.perf_counter() - start)
print(statistics.median(seconds))
"""


def run_script(directory: Path, name: str, code: str) -> tuple[str, float]:
    """Return the output and the time of `code` in a new process that caches in `directory`."""
    script = directory / f"{name}.py"
    if not script.exists():  # Numba recompiles a file that has been rewritten
        script.write_text(code, encoding="utf-8")
    road = find_examples()["road"]
    command = [
        sys.executable,
        str(script),
        road.text,
        str(road.directory / "data.R"),
        *road.monitor,
    ]
    caches = {
        "JAGSLITE_CACHE": str(directory / "kernels"),
        "NUMBA_CACHE_DIR": str(directory / "jitted"),
    }
    return measure_time(
        lambda: subprocess.check_output(command, env=os.environ | caches, text=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="new processes of each kind")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _, cold_seconds = run_script(directory, "road", _SAMPLE)
        run_script(directory, "numba_only", _ONE_CACHED_FUNCTION)
        pairs = [
            (
                run_script(directory, "road", _SAMPLE)[1],
                run_script(directory, "numba_only", _ONE_CACHED_FUNCTION)[1],
            )
            for _ in range(repeats)
        ]
        edit_seconds, _ = run_script(directory, "edits", _SAMPLE + _EDITS)
    warm_seconds, numba_seconds = map(statistics.median, zip(*pairs, strict=True))

    print_heading("situation", "seconds")
    print_row(["First call on a machine, with an empty cache", format_number(cold_seconds)])
    print_row(
        [
            f"A new process after that ({warm_seconds / numba_seconds:.2f} × the next row)",
            format_number(warm_seconds),
        ]
    )
    print_row(["Importing Numba and loading one cached function", format_number(numba_seconds)])
    print_row(["An edited model in a running process", format_number(float(edit_seconds))])


if __name__ == "__main__":
    main()
