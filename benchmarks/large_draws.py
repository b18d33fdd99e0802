"""Time the operations on a fit whose draws are on disk, and report the peak resident set.

    python -m benchmarks.large_draws [--gigabytes 10] [--elements 20000] [--all]

By default it samples and summarises 2.2 GB. With `--all` it also saves, loads and resumes the fit,
which needs three times its size in the temporary directory. The model has many random effects, few
of them observed, so most of the time goes to storage and summaries. The resident set
is that of the whole process so far, and includes mapped pages of files.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

import jagslite
from benchmarks.measuring import format_number, measure_time, print_heading, print_row

Result = TypeVar("Result")
CHAIN_COUNT = 4
MODEL = """model {
  for (i in 1:N) { u[i] ~ dnorm(m, tau) }
  for (i in 1:length(y)) { y[i] ~ dnorm(u[i], 4) }
  m ~ dnorm(0, 0.01)
  tau ~ dgamma(1, 1)
}"""


def get_peak_gigabytes() -> float:
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9


def report_step(label: str, action: Callable[[], Result]) -> Result:
    start = time.process_time()
    result, seconds = measure_time(action)
    figures = seconds, time.process_time() - start, get_peak_gigabytes()
    print_row([label, *map(format_number, figures)])
    return result


def measure_fit(element_count: int, draw_count: int, include_files: bool) -> None:
    data = {"N": element_count, "y": np.random.default_rng(1).normal(size=min(element_count, 50))}
    print(f"\n{8e-9 * CHAIN_COUNT * draw_count * element_count:.2g} GB of draws:\n")
    print_heading("Step", "Seconds", "CPU seconds", "Peak resident GB")
    fit = report_step(
        "sample", lambda: jagslite.sample(MODEL, data, draws=draw_count, seed=1, progress=False)
    )
    report_step("print", lambda: str(fit))
    report_step("mean and sd", lambda: (fit.mean("u"), fit.sd("u")))
    report_step("HDI and threshold", lambda: fit.summary("u[1:20]", hdi=0.95, threshold=0))
    report_step("summary", fit.summary)
    if include_files:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "run.fit"
            report_step("save", lambda: fit.save(path))
            report_step("load", lambda: jagslite.load(path))
        report_step("resume", lambda: jagslite.resume(fit, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.2)
    parser.add_argument("--elements", type=int, default=20_000)
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args()
    measure_fit(20, 1000, options.all)
    draw_count = round(options.gigabytes * 1e9 / (8 * CHAIN_COUNT * options.elements))
    measure_fit(options.elements, draw_count, options.all)


if __name__ == "__main__":
    main()
