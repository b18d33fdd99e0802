"""Priors of the hyperparameters, and their updates given the coefficients."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.problem import Point, Problem, Settings

_MAX_LOGODDS = 1e4  # replaces an infinite value in sums
_LOG_JUMP_RANGE = (-1.0, 4.0)  # of the scale of a long proposal, on the unconstrained scale
_LOG_MODE_JUMP_RANGE = (-0.5, 2.0)  # of the scale of `propose`


class Statistics(NamedTuple):
    """What the hyperparameters depend on."""

    included: Matrix  # indices
    effects: Floats  # of the included variables
    residual_squares: float  # 0 in the binomial family
    u_deviations: Floats  # u - u_mean where the prior is normal, and otherwise 0


class Hyperprior(Protocol):
    """A prior over a vector, the position, that determines the hyperparameters."""

    initial_position: Floats
    may_have_separate_modes: bool

    def build_point(self, position: Floats) -> Point: ...

    def propose(self, position: Floats, rng: np.random.Generator) -> tuple[Floats, Point | None]:
        """Return a symmetric, distant proposal, and its point unless its prior density is 0."""

    def update(
        self, position: Floats, point: Point, statistics: Statistics, rng: np.random.Generator
    ) -> tuple[Floats, Point]:
        """Return a new position and its point. The conditional distribution is invariant."""


class GridHyperprior:
    """A uniform prior over `points`, except for the variances that `settings` has estimated.

    Then `sa` is scaled inverse χ² with `n0` degrees of freedom (at least 1) and scale `sa0`, and
    `sigma` has density 1/sigma. The position is the grid index, `sa` and `sigma`.
    """

    def __init__(self, problem: Problem, points: Sequence[Point], settings: Settings) -> None:
        self._problem, self._points, self._settings = problem, points, settings
        self._is_gaussian = problem.family == "gaussian"
        self._updates_sigma = settings.update_sigma and self._is_gaussian
        logodds, self._sa, self._sigma = (
            np.array([np.atleast_1d(getattr(point, field)) for point in points]).T
            for field in ("logodds", "sa", "sigma")
        )
        shape = problem.p, len(points)
        self._logodds = np.broadcast_to(np.clip(logodds, -_MAX_LOGODDS, _MAX_LOGODDS), shape)
        self._sa = np.broadcast_to(self._sa, shape)
        self._log_empty = -np.logaddexp(0, self._logodds[: len(logodds)]).mean(axis=0) * problem.p
        index = int(self._log_empty.argmax())
        self.initial_position = np.array([index, self._sa[0, index], self._sigma[0, index]])
        steps = np.abs(np.diff(self._logodds[: len(logodds)]))
        is_fine = settings.update_sa and steps.max(initial=0) < 1
        self.may_have_separate_modes = len(points) > 1 and not is_fine

    def propose(self, position: Floats, rng: np.random.Generator) -> tuple[Floats, Point | None]:
        proposal = self._build_position(int(rng.integers(len(self._points))), *position[1:])
        return proposal, self.build_point(proposal)

    def _build_position(self, index: int, sa: float, sigma: float) -> Floats:
        sa = sa if self._settings.update_sa else self._sa[0, index]
        return np.array([index, sa, sigma if self._updates_sigma else self._sigma[0, index]])

    def build_point(self, position: Floats) -> Point:
        index, sa, sigma = position.tolist()
        point = self._points[int(index)]
        return Point(
            point.logodds,
            sa if self._settings.update_sa else point.sa,
            sigma if self._is_gaussian else 1.0,
        )

    def update(
        self, position: Floats, point: Point, statistics: Statistics, rng: np.random.Generator
    ) -> tuple[Floats, Point]:
        settings, (included, effects, residual_squares, _) = self._settings, statistics
        index, sa, sigma = int(position[0]), position[1], point.sigma
        count, total = len(included), np.full(len(self._points), residual_squares)
        deviance = np.zeros(len(total))
        if settings.update_sa:
            n0, squares = max(settings.n0, 1), effects.dot(effects)
            sa = (n0 * settings.sa0 + squares / sigma) / rng.chisquare(n0 + count)
            total += squares / sa
        else:
            variances = self._sa[included]
            total += (effects * effects) @ (1 / variances)
            deviance += np.log(variances).sum(axis=0)
        degrees_of_freedom = self._problem.n + count
        if len(total) > 1:
            # With an estimated `sa`, the terms in `total` are equal unless `sigma` is on the grid.
            if self._is_gaussian and not self._updates_sigma:
                deviance += total / self._sigma[0] + degrees_of_freedom * np.log(self._sigma[0])
            elif not settings.update_sa:  # an estimated `sigma` is integrated out
                deviance += degrees_of_freedom * np.log(total) if self._is_gaussian else total
            log_weights = rng.gumbel(size=len(total)) + self._log_empty - deviance / 2
            is_common = self._logodds.strides[0] == 0
            log_weights += count * self._logodds[0] if is_common else self._logodds[included].sum(0)
            index = int(log_weights.argmax())
        if self._updates_sigma:
            sigma = total[index] / rng.chisquare(degrees_of_freedom)
        position = self._build_position(index, sa, sigma)
        return position, self.build_point(position)


class ContinuousHyperprior:
    """Any prior over an unconstrained position, updated by Metropolis steps on each coordinate.

    `build_point` gives the hyperparameters with their log prior density, or None where it is 0.
    Each coordinate has a local proposal, and a long one that can reach another mode. `scales` are
    the approximate conditional standard deviations.
    """

    def __init__(
        self,
        problem: Problem,
        build_point: Callable[[Floats], Point | None],
        initial_position: Floats,
        scales: Floats,
    ) -> None:
        self._problem, self._build_point = problem, build_point
        self.initial_position, self._scales = initial_position, scales
        self.may_have_separate_modes = len(scales) > 0

    def propose(self, position: Floats, rng: np.random.Generator) -> tuple[Floats, Point | None]:
        """Move a random subset of the coordinates."""
        is_moved = rng.permutation(len(position)) <= rng.integers(len(position))
        factor = math.exp(rng.uniform(*_LOG_MODE_JUMP_RANGE))
        scales = is_moved * np.maximum(self._scales, 1) * factor
        proposal = position + scales * rng.standard_normal(len(position))
        return proposal, self._build_point(proposal)

    def build_point(self, position: Floats) -> Point:
        point = self._build_point(position)
        assert point is not None
        return point

    def update(
        self, position: Floats, point: Point, statistics: Statistics, rng: np.random.Generator
    ) -> tuple[Floats, Point]:
        if not len(position):
            return position, point
        log_density = self._compute_log_density(point, statistics)
        for k, scale in enumerate(self._scales.tolist()):
            for log_range in (math.log(scale / 4), math.log(4 * scale)), _LOG_JUMP_RANGE:
                proposal = position.copy()
                proposal[k] += math.exp(rng.uniform(*log_range)) * rng.standard_normal()
                if proposed_point := self._build_point(proposal):
                    proposed_density = self._compute_log_density(proposed_point, statistics)
                    if proposed_density - log_density > -rng.exponential():
                        position, point, log_density = proposal, proposed_point, proposed_density
        return position, point

    def _compute_log_density(self, point: Point, statistics: Statistics) -> float:
        problem, (included, effects, residual_squares, u_deviations) = self._problem, statistics
        if isinstance(point.logodds, float) and isinstance(point.sa, float):
            logodds = min(max(point.logodds, -_MAX_LOGODDS), _MAX_LOGODDS)
            total = len(included) * (logodds - math.log(point.sa) / 2)
            total -= problem.p * np.logaddexp(0, logodds) + effects @ effects / point.sa / 2
        else:
            odds = np.clip(np.full(problem.p, point.logodds), -_MAX_LOGODDS, _MAX_LOGODDS)
            variances = np.broadcast_to(point.sa, problem.p)[included]
            total = odds[included].sum() - np.logaddexp(0, odds).sum()
            total -= (np.log(variances) + effects**2 / variances).sum() / 2
        if problem.family == "gaussian":
            total -= (problem.n * math.log(point.sigma) + residual_squares / point.sigma) / 2
        scale = point.u_precision_scale
        u_terms = np.log(scale) - scale * problem.u_precision * u_deviations**2
        return float(total + u_terms.dot(~problem.flat) / 2 + point.log_weight)
