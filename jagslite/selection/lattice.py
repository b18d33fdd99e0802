"""An adaptive grid over the posterior of the hyperparameters, for priors of any width.

Lattice index k maps to the unconstrained position u = center + step · 3 sinh(k/3), with steps of
about one posterior standard deviation. The sum over the lattice is the trapezoid rule in k, and the
sinh transform reaches heavy tails with few points.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jagslite.errors import ModelError
from jagslite.selection.ascent import Solution
from jagslite.selection.kernels import Floats
from jagslite.selection.mean_field import MeanField
from jagslite.selection.priors import Priors
from jagslite.selection.problem import Point, Settings, Start

Solver = Callable[[list[Point], Settings, Start], MeanField]
LogWeightFunction = Callable[[list[Floats]], list[float]]

_SINH_SCALE = 3.0
_MAX_LOG_WEIGHT_DROP = 6.0  # the lattice ends where the log weight is this far below its maximum
# Target range of the second difference of the log weight, which is (step / posterior sd)².
_MIN_SECOND_DIFFERENCE, _MAX_SECOND_DIFFERENCE = 0.4, 2.0
_MIN_GAIN = 0.2  # in log weight, for the search to move
_MAX_ROUNDS = 200
_MAX_POINTS = 5000
_PILOT_TOL = 3e-3


@dataclass(frozen=True)
class Lattice:
    center: Floats
    steps: Floats

    def compute_position(self, k: Floats) -> Floats:
        return self.center + self.steps * _SINH_SCALE * np.sinh(k / _SINH_SCALE)

    def compute_log_volume(self, k: Floats) -> float:
        return float(np.log(self.steps * np.cosh(k / _SINH_SCALE)).sum())


def build_lattice(
    priors: Priors, solver: Solver, settings: Settings
) -> tuple[Lattice, Floats, list[Solution]]:
    """Return the lattice, and the indices and solutions of its points of appreciable weight.

    Random restarts search for the best mode, and all points are then solved from it.
    """
    axes = np.eye(len(priors.hyperparameters))
    lattice, start = build_initial_lattice(priors), Start()
    if len(axes):
        pilot = _PilotSolver(priors, solver, replace(settings, tol=max(settings.tol, _PILOT_TOL)))
        lattice = _find_mode(pilot.compute_log_weights, lattice)
        first_mode_log_weight = pilot.max_log_weight
        neighbors = [lattice.compute_position(k * axis) for axis in axes for k in (-2, -1, 1, 2)]
        pilot.compute_log_weights([lattice.center, *neighbors], restart=True)
        if pilot.max_log_weight > first_mode_log_weight + 1:
            lattice = _find_mode(pilot.compute_log_weights, lattice)
        start = pilot.start

    solved: dict[tuple[float, ...], Solution] = {}
    frontier = [(0.0,) * len(axes)]
    visited = set(frontier)
    while frontier:
        points = {
            k: replace(point, log_weight=point.log_weight + lattice.compute_log_volume(np.array(k)))
            for k in frontier
            if (point := priors.build_point(lattice.compute_position(np.array(k))))
        }
        if points:
            solutions = solver(list(points.values()), settings, start).solutions
            solved.update(zip(points, solutions, strict=True))
        if len(solved) > _MAX_POINTS:
            raise ModelError("the posterior of the hyperparameters is too wide for a grid")
        min_log_weight = max(map(_get_log_weight, solved.values())) - _MAX_LOG_WEIGHT_DROP
        inner = [k for k in points if _get_log_weight(solved[k]) > min_log_weight]
        frontier = sorted({tuple(k + move) for k in inner for move in (*axes, *-axes)} - visited)
        visited.update(frontier)
    order = sorted(solved)
    return lattice, np.array(order), [solved[k] for k in order]


def _get_log_weight(solution: Solution) -> float:
    return float(solution.logw[-1] + solution.point.log_weight)


class _PilotSolver:
    """Solves at a loose tolerance, starting each point from the best solution so far."""

    def __init__(self, priors: Priors, solver: Solver, settings: Settings) -> None:
        self._priors, self._solver, self._settings = priors, solver, settings
        self.start, self.max_log_weight = Start(), -np.inf

    def compute_log_weights(
        self, positions: Sequence[Floats], restart: bool = False
    ) -> list[float]:
        points = {
            k: point for k, u in enumerate(positions) if (point := self._priors.build_point(u))
        }
        log_weights = [-np.inf] * len(positions)
        if points:
            start = Start() if restart else self.start
            solutions = self._solver(list(points.values()), self._settings, start).solutions
            for k, solution in zip(points, solutions, strict=True):
                log_weights[k] = _get_log_weight(solution)
                if log_weights[k] > self.max_log_weight:
                    self.max_log_weight = log_weights[k]
                    self.start = Start(solution.alpha, solution.mu, solution.eta)
        return log_weights


def _find_mode(compute_log_weights: LogWeightFunction, lattice: Lattice) -> Lattice:
    """Maximise the log weight by coordinate search, and scale the steps to its curvature."""
    center, steps = lattice.center.copy(), lattice.steps.copy()
    (max_log_weight,) = compute_log_weights([center])
    for _ in range(_MAX_ROUNDS):
        previous = np.concatenate([center, steps])
        for k, axis in enumerate(np.eye(len(center))):
            neighbors = [center - steps * axis, center + steps * axis]
            neighbor_log_weights = compute_log_weights(neighbors)
            second_difference = 2 * max_log_weight - sum(neighbor_log_weights)
            best, is_flat = max(neighbor_log_weights), second_difference < _MIN_SECOND_DIFFERENCE
            if best > max_log_weight + (_MIN_GAIN if is_flat else 1):
                center, max_log_weight = neighbors[int(np.argmax(neighbor_log_weights))], best
                steps[k] *= 2 if is_flat else 1
            elif second_difference > _MAX_SECOND_DIFFERENCE:
                steps[k] *= max(second_difference**-0.5, 0.2)
            elif is_flat:
                steps[k] = min(2 * steps[k], 1)
        if np.array_equal(previous, np.concatenate([center, steps])):
            break
    return Lattice(center, steps)


def build_initial_lattice(priors: Priors) -> Lattice:
    """Return the lattice for data that are noise except for one effect of the same magnitude.

    This needs no solver call, and keeps the search away from dense models, which are slow to fit.
    """
    problem, size = priors.problem, len(priors.hyperparameters)
    is_gaussian = problem.family == "gaussian"
    y_variance = (np.var(problem.y - problem.offset) or 1.0) if is_gaussian else 1.0
    effect_variance = y_variance / (np.mean(problem.mean_squares) or 1.0)

    def approximate_log_weight(u: Floats) -> float:
        point = priors.build_point(u)
        if point is None:
            return -np.inf
        odds = np.clip(point.logodds, -1e3, 1e3)
        total = np.mean(odds) - (problem.p + 1) * np.mean(np.logaddexp(0, odds))
        total -= np.mean(np.log(point.sa) + effect_variance / point.sa) / 2
        total -= is_gaussian * problem.n * (np.log(point.sigma) + y_variance / point.sigma) / 2
        total += np.sum(np.log(point.u_precision_scale) - y_variance * point.u_precision_scale) / 2
        return float(total + point.log_weight)

    candidates = (
        np.random.default_rng(0).standard_normal((500, size)) * np.linspace(0, 5, 500)[:, None]
    )
    for u in candidates:
        if approximate_log_weight(u) > -np.inf:
            return _find_mode(
                lambda positions: list(map(approximate_log_weight, positions)),
                Lattice(u, np.ones(size)),
            )
    position = priors.regression.likelihood[0].relation.position
    raise ModelError("found no values of the hyperparameters with positive prior density", position)
