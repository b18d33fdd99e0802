"""Time large problems at a base size and at ten times that size, each in a new process.

At ten times their base size, `line` and `regression` have a million rows.
"""

import argparse
import gc
import multiprocessing
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

import jagslite
from benchmarks.latent_problems import LATENT_PROBLEMS
from benchmarks.measuring import format_number, measure_time, print_heading, print_row
from benchmarks.problems import SCALING_PROBLEMS, Problem
from benchmarks.research_problems import RESEARCH_PROBLEMS
from benchmarks.weak_scale_problems import WEAK_SCALE_PROBLEMS
from jagslite.errors import ConvergenceWarning, Error
from jagslite.results.convergence import assess_convergence

PROBLEMS = SCALING_PROBLEMS | RESEARCH_PROBLEMS | WEAK_SCALE_PROBLEMS | LATENT_PROBLEMS
TARGET_ESS, CHAINS = 400, 2
_BUILD_COUNT, _WARMUP, _ITERATION_COUNT = 5, 500, 400
_CHAIN_SECONDS = 2  # of sampling, to compare one core with two


def measure_problem(name: str, size: int, max_seconds: float) -> list[str]:
    """Return the cells of one table row."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    simulate, base_size = PROBLEMS[name]
    small = simulate(base_size // 10, np.random.default_rng(1))
    _sample_problem(small, warmup=200, draws=10)  # loads the compiled code
    problem = simulate(size, np.random.default_rng(1))
    iteration_seconds, peak_memory = _measure_iteration_time(problem), _measure_peak_memory()
    build_seconds = statistics.median(_build_model(problem)[1] for _ in range(_BUILD_COUNT))
    time_ratio = _measure_two_core_ratio(problem, iteration_seconds) if size <= base_size else "–"
    fit, seconds = measure_time(
        lambda: _sample_problem(problem, ess=TARGET_ESS, max_seconds=max_seconds)
    )
    min_ess, _, failures = assess_convergence(fit, TARGET_ESS)
    errors = [np.abs(fit.mean(node) - x) / fit.sd(node) for node, x in problem.true_values.items()]
    return [
        format_number(build_seconds),
        peak_memory,
        format_number(1000 * iteration_seconds),
        time_ratio,
        f"**ESS {min_ess:.0f} in {seconds:.0f}**" if failures else format_number(seconds),
        f"{max(np.max(error) for error in errors):.1f}",
    ]


def _sample_problem(problem: Problem, **options: float) -> "jagslite.Fit":
    model, data, true_values = problem
    return jagslite.sample(
        model,
        data=data,
        monitor=list(true_values),
        chains=CHAINS,
        seed=1,
        progress=False,
        **options,
    )


def _build_model(problem: Problem) -> tuple["jagslite.Model", float]:
    gc.collect()
    return measure_time(
        lambda: jagslite.Model(problem.model, data=problem.data, chains=1, seed=1, progress=False)
    )


def _measure_iteration_time(problem: Problem) -> float:
    """Return the seconds per iteration of one chain, after warm-up."""
    model, _ = _build_model(problem)
    model.update(_WARMUP)
    model.sample(1, list(problem.true_values))
    return measure_time(lambda: model.update(_ITERATION_COUNT))[1] / _ITERATION_COUNT


def _measure_two_core_ratio(problem: Problem, iteration_seconds: float) -> str:
    """Return the time of a complete call on two cores, divided by its time on one."""
    draws = round(_CHAIN_SECONDS / iteration_seconds)
    _, one_core_seconds = measure_time(lambda: _sample_problem(problem, draws=draws, cores=1))
    _, two_core_seconds = measure_time(lambda: _sample_problem(problem, draws=draws, cores=2))
    return f"{two_core_seconds / one_core_seconds:.2f}"


def _measure_peak_memory() -> str:
    if sys.platform == "win32":
        return "–"
    import resource

    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return format_number(peak_memory / (2**20 if sys.platform == "darwin" else 2**10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(PROBLEMS)} (default: all)")
    parser.add_argument(
        "--scales", type=float, nargs="+", default=[1, 10], help="multiples of the base size"
    )
    parser.add_argument("--max-seconds", type=float, default=60)
    options = parser.parse_args()
    if unknown := set(options.problems) - set(PROBLEMS):
        parser.error(f"no problem is called {', '.join(sorted(unknown))}")

    headings = ["build (s)", "peak (MB)", "iteration (ms)", "two cores ÷ one"]
    headings += [f"to ESS {TARGET_ESS} (s)", "max error (sd)"]
    print_heading("problem", "size", *headings)
    for name in options.problems or PROBLEMS:
        for scale in options.scales:
            size = round(scale * PROBLEMS[name][1])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    cells = process.submit(
                        measure_problem, name, size, options.max_seconds
                    ).result()
                except (Error, BrokenProcessPool) as error:
                    cells = [f"**failed: {str(error).splitlines()[0]}**"]
            print_row([name, f"{size:,}", *cells])


if __name__ == "__main__":
    main()
