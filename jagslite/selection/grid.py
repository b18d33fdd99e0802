"""The outer loop: solve at every point of a grid of hyperparameters, in two stages."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from threading import Event

import numpy as np

from jagslite.errors import ConvergenceWarning
from jagslite.runtime.scheduler import count_usable_cores
from jagslite.selection.ascent import Solution, Task, run_coordinate_ascents
from jagslite.selection.kernels import Floats
from jagslite.selection.mean_field import MeanField
from jagslite.selection.options import create_progress_bar
from jagslite.selection.problem import Point, Problem, Settings, Start
from jagslite.warning_context import emit_warning

_MIN_ENTRIES_FOR_THREADS = 500_000  # below this, threads mostly wait for the GIL


def solve_grid(
    problem: Problem,
    points: Sequence[Point],
    settings: Settings,
    starts: Sequence[Start],
    two_stage: bool,
    seed: int | None,
    cores: int | None,
    progress: bool | None,
) -> MeanField:
    """Return the mean-field fit of `problem` at `points`. `solve` describes the arguments."""
    two_stage = two_stage and len(points) > 1
    rngs = np.random.default_rng(seed).spawn(len(points))
    if cores is None:
        cores = count_usable_cores() if problem.columns.size >= _MIN_ENTRIES_FOR_THREADS else 1
    cancelled = Event()

    def build_initial_task(k: int) -> Task:
        alpha, mu, eta = starts[k].alpha, starts[k].mu, starts[k].eta
        if alpha is None:
            alpha = rngs[k].random(problem.p)
            alpha /= alpha.sum()
        if mu is None:
            mu = rngs[k].standard_normal(problem.p) * _compute_initial_scale(problem)
            if settings.unitless_sa and problem.scaled_slab:
                mu *= np.sqrt(points[k].sigma)
        eta = np.ones(problem.n) if eta is None else eta
        return Task(points[k], alpha, mu, eta)

    def build_task_from_best(k: int) -> Task:
        point, eta = points[k], starts[k].eta
        if settings.update_sa:
            point = replace(point, sa=best.point.sa)
        if settings.update_sigma:
            point = replace(point, sigma=best.point.sigma)
        if settings.optimize_eta or eta is None:
            eta = best.eta
        return Task(point, best.alpha, best.mu, eta)

    progress_bar = create_progress_bar(len(points) * (1 + two_stage), "fit", progress)
    iterations: list[list[int]] = []

    def run_stage(build_task: Callable[[int], Task]) -> list[Solution]:
        pending, solved = deque(range(len(points))), dict[int, Solution]()

        def take_task() -> tuple[int, Task] | None:
            try:
                k = pending.pop()  # the last points of a default grid take the most iterations
            except IndexError:
                return None
            return k, build_task(k)

        def put_solution(k: int, solution: Solution) -> None:
            solved[k] = solution
            progress_bar.update()

        arguments = problem, settings, take_task, put_solution, cancelled
        thread_count = min(cores, len(points))
        futures = [pool.submit(run_coordinate_ascents, *arguments) for _ in range(thread_count)]
        for future in as_completed(futures):
            future.result()
        solutions = [solved[k] for k in range(len(points))]
        iterations.append([len(solution.logw) for solution in solutions])
        return solutions

    with progress_bar, ThreadPoolExecutor(cores) as pool:
        try:
            if two_stage:
                best = max(
                    run_stage(build_initial_task), key=lambda s: s.logw[-1] + s.point.log_weight
                )
            solutions = run_stage(build_task_from_best if two_stage else build_initial_task)
        finally:
            cancelled.set()  # after Ctrl-C or an error, the threads stop within an iteration
            pool.shutdown(cancel_futures=True)

    if unconverged_count := sum(not solution.converged for solution in solutions):
        emit_warning(
            f"The solver reached maxiter={settings.maxiter} at {unconverged_count} of "
            f"{len(points)} grid points, so it has not converged. Increase `maxiter`.",
            ConvergenceWarning,
        )
    return MeanField(problem, solutions, np.array(iterations))


def _compute_initial_scale(problem: Problem) -> Floats:
    """Return 1, or less for a large column, since η converges slowly from a large predictor."""
    return np.asarray(1 / np.sqrt(np.maximum(problem.mean_squares, 1)))
