"""Adaptive quadrature of many integrals of one dimension, at each posterior draw θ.

    log ∫ exp f(u, θ) du ≈ log |L| + log Σₖ wₖ exp f(m + L tₖ, θ)

Newton's method finds the centre m and the scale L of each integrand at each draw (Naylor and Smith,
1982; Liu and Pierce, 1994). The rule (t, w) is the smallest that agrees with a much larger one at a
sample of the draws: Gauss-Hermite, then the trapezoidal rule after a sinh transformation, which
suits skewed and heavy-tailed integrands, or randomised quasi-Monte Carlo in many dimensions.

A few draws may need more than that sample does, such as those with a tiny shape of a beta node. In
one dimension, a draw is integrated again by the largest rule if the odd and the even points of the
trapezoidal rule disagree, or if its end points matter. A bracketing search then finds the centre.

In two or three dimensions, a vague prior can give a few integrands a tail that no product rule
reaches. Each is multiplied, for every axis, by the ratio of a long rule along that axis to the
short one. That is exact for a product of functions of one coordinate each.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from jagslite.codegen.program import Program, Registers
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.runtime.evaluation.draw_evaluation import find_inputs
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.quadrature_kernels import (
    DrawRows,
    Grid,
    Routines,
    apply_newton_step,
    evaluate_grid,
)

_TOLERANCE = 0.04  # of the error in the total score at one draw, for up to 400 integrals
_PILOT_ROW_COUNT = 12
_PILOT_INTEGRAL_COUNT = 60_000  # in all the rows; so many integrals leave θ little variance
_MAX_NEWTON_STEPS = 20
_MAX_CHUNK_ROWS, _MAX_CHUNK_VALUES = 128, 1 << 19
# The limits on log(odd points / even points), and on the fraction of an integral at the end points.
_MAX_ALIASING, _MAX_END_FRACTION = 0.5, 0.005
_MAX_REPEATED_FRACTION = 0.25  # of the draws, which bounds the cost of a discontinuous integrand
_DISTANCES = 2.0 ** np.arange(-14, 15)  # at which the bracketing search evaluates an integrand
_BRACKET_POINTS, _BRACKET_STEP_COUNT = np.linspace(-1, 1, 17), 5
# By dimension: the sizes of the short and the long trapezoidal rule, and of the rule across them.
_CORRECTED_SIZES = {2: (27, 193, 5), 3: (13, 193, 3)}
_MIN_TRAPEZOID_SIZE = 25  # in one dimension, where every Gauss-Hermite rule is smaller


class Rule(NamedTuple):
    points: Floats  # (point, dimension)
    log_weights: Floats


class _Location(NamedTuple):
    centers: Floats  # (row, dimension, integral)
    factors: Floats  # (row, dimension, dimension, integral), upper triangular


class Integrals:
    """The integrals of exp(`integrands`) over `coordinates`, which is (dimension, integral).

    `starts` is (row, dimension, integral): posterior draws of the coordinates, from which Newton's
    method starts. Integral i counts `weights[i]` times in the total score, with its sign. With
    `corrects_tails`, inaccurate integrals get the correction for long tails. For a fixed rule,
    all the integrals may share one column of `coordinates` and `starts`.
    """

    def __init__(
        self,
        integrands: Expr,
        coordinates: Ints,
        starts: Floats,
        weights: Floats,
        corrects_tails: bool = False,
    ) -> None:
        dag, self._integrands, self._coordinates = integrands.dag, integrands, coordinates
        self._dimension, self._count = len(coordinates), len(integrands.refs)
        self._variables = dag.exclude_nodes(find_inputs(integrands), coordinates.ravel())
        self._state_indices = dag.get_state_indices(self._variables)
        self._context = ChainContext(np.full(len(dag.variables), np.nan), 0)
        self._registers = Registers(Program(integrands, coordinates.ravel()), self._context)
        self._starts, self.weights = starts, weights
        deviations = starts.std(axis=0)
        self._scales = np.eye(self._dimension)[:, :, None] * np.where(deviations > 0, deviations, 1)
        self._rules = _list_rules(self._dimension)
        self._build_rule, self.error = self._rules[0], math.inf
        self.relative_error = math.inf
        self._corrects_tails = corrects_tails and self._dimension in _CORRECTED_SIZES
        self._irregular_indices = np.empty(0, np.int64)
        self._rng = np.random.default_rng(0)

    def select_rule(self, draws: DrawTable, tolerance: float = _TOLERANCE) -> int:
        """Choose the rule for `draws`, and return the number of operations for each draw.

        `error` becomes the root mean square error of the total by that rule, before any correction
        of the tails, and `relative_error` its ratio to the tolerance.
        """
        row_count = int(np.clip(_PILOT_INTEGRAL_COUNT // self._count, 2, _PILOT_ROW_COUNT))
        rows = draws.thin_draws(row_count).get_rows(self._variables)
        location = self._locate_integrands(rows, 0)
        reference = self._apply_rule(self._rules[-1](self._rng), rows, location)
        max_error = compute_max_error(self._count, tolerance)
        corrections = _list_correction_rules(self._dimension) if self._corrects_tails else []
        correction_size = sum(len(rule.points) for _, rule in corrections)
        for build_rule in self._rules[:-1]:
            self._build_rule, rule = build_rule, build_rule(self._rng)
            errors = self._apply_rule(rule, rows, location) - reference
            errors = np.where(np.isfinite(reference), errors, 0) * self.weights
            self.error = measure_total_error(errors)
            is_irregular = np.sqrt(np.square(errors).mean(axis=0)) > tolerance / 2
            is_irregular &= self._corrects_tails and self.error > max_error
            extra_count = int(is_irregular.mean() * correction_size)
            is_cheap = extra_count <= len(rule.points)  # or else the next rule may cost less
            if is_cheap and measure_total_error(errors[:, ~is_irregular]) <= max_error:
                break
        self.relative_error = self.error / max_error
        point_count = len(rule.points) + extra_count + 3 * len(_build_stencil(self._dimension))
        self._irregular_indices = np.flatnonzero(is_irregular)
        return point_count * self.operand_count

    def integrate_rows(self, draws: DrawTable) -> Floats:
        """Return the log of each integral, as (row, integral)."""
        results = self._integrate_chunks(draws, self._apply_selected_rule)
        if len(indices := self._irregular_indices):
            part = self.take_integrals(indices)
            results[:, indices] = part._integrate_chunks(draws, part._apply_corrected_rule)
        return results

    @property
    def operand_count(self) -> int:
        return self._registers.program.operand_count

    def take_integrals(self, indices: Ints) -> "Integrals":
        return Integrals(
            self._integrands[indices],
            self._coordinates[:, indices],
            self._starts.take(indices, axis=2),
            self.weights[indices],
            self._corrects_tails,
        )

    def apply_fixed_rule(self, rule: Rule, draws: DrawTable) -> Floats:
        """Return the log of each integral by `rule` with m = 0 and L = I, as (row, integral)."""
        rows, shape, results = draws.get_rows(self._variables), self._coordinates.shape, []
        chunk_size = max(_MAX_CHUNK_VALUES // (self._count * len(rule.points)), 1)
        for chunk in np.split(rows, np.arange(chunk_size, len(rows), chunk_size)):
            centers = np.zeros((len(chunk), *shape))
            factors = centers[:, None] + np.eye(self._dimension)[:, :, None]
            results.append(self._apply_rule(rule, chunk, _Location(centers, factors)))
        return np.concatenate(results)

    def _integrate_chunks(
        self, draws: DrawTable, integrate: Callable[[Floats, _Location], Floats]
    ) -> Floats:
        rows = draws.get_rows(self._variables)
        results = np.empty((len(rows), self._count))
        row_size = self._count * len(_build_stencil(self._dimension))
        chunk_size = min(max(_MAX_CHUNK_VALUES // (4 * row_size), 1), _MAX_CHUNK_ROWS)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            results[chunk] = integrate(rows[chunk], self._locate_integrands(rows[chunk], start))
        return results

    def _apply_selected_rule(self, rows: Floats, location: _Location) -> Floats:
        rule = self._build_rule(self._rng)
        if self._dimension == 1 and len(rule.points) >= _MIN_TRAPEZOID_SIZE:
            return self._apply_checked_rule(rule, rows, location)
        return self._apply_rule(rule, rows, location)

    def _apply_corrected_rule(self, rows: Floats, location: _Location) -> Floats:
        rules = _list_correction_rules(self._dimension)
        base, *terms = (sign * self._apply_rule(rule, rows, location) for sign, rule in rules)
        return np.asarray(base + np.nan_to_num(np.sum(terms, axis=0), posinf=0.0, neginf=0.0))

    def _apply_checked_rule(self, rule: Rule, rows: Floats, location: _Location) -> Floats:
        """Apply the trapezoidal `rule`, and the largest one where that is inaccurate."""
        indices = np.arange(len(rule.points))
        odd, even, ends = (
            self._apply_rule(Rule(rule.points[k], rule.log_weights[k]), rows, location)
            for k in (indices[1::2], indices[2:-1:2], indices[[0, -1]])
        )
        total = np.logaddexp(np.logaddexp(odd, even), ends)
        errors = np.fmax(
            np.abs(odd - even) / _MAX_ALIASING, np.exp(ends - total) / _MAX_END_FRACTION
        )
        errors = np.nan_to_num(errors).max(axis=1)
        worst = np.argsort(-errors)[: math.ceil(_MAX_REPEATED_FRACTION * len(rows))]
        if len(worst := worst[errors[worst] > 1]):
            location = self._bracket_modes(rows[worst], _Location(*(x[worst] for x in location)))
            total[worst] = self._apply_rule(self._rules[-1](self._rng), rows[worst], location)
        return np.asarray(total)

    def _bracket_modes(self, rows: Floats, location: _Location) -> _Location:
        """Return the modes of one-dimensional integrands, with the scale of the steeper side.

        Unlike Newton's method, this suits a log density that is linear up to a sharp fall.
        """
        centers, scales = location.centers[:, 0], location.factors[:, 0, 0]

        def evaluate(points: Floats, units: Floats) -> Floats:
            grid = _Location(centers[:, None].copy(), units[:, None, None].copy())
            return self._evaluate_points(points[:, None].copy(), rows, grid)

        points = np.concatenate([[0.0], _DISTANCES, -_DISTANCES])
        steps = points[evaluate(points, scales).argmax(axis=1)] * scales
        centers, widths = centers + steps, np.maximum(np.abs(steps), _DISTANCES[0] * scales)
        for _ in range(_BRACKET_STEP_COUNT):
            values = evaluate(_BRACKET_POINTS, widths)
            steps = _BRACKET_POINTS[values.argmax(axis=1)] * np.isfinite(values.max(axis=1))
            centers, widths = centers + steps * widths, widths * np.diff(_BRACKET_POINTS)[0]
        values = evaluate(points, scales)
        sides = values[:, 1:].reshape(len(rows), 2, len(_DISTANCES), -1)
        # At the edge of an integrand's support, only the other side has a scale.
        is_near = (sides > values[:, :1, None] - 1.0) | np.isinf(sides[:, :, :1])
        counts = is_near.all(axis=1).cumprod(axis=1).sum(axis=1)
        scales = scales * _DISTANCES[np.maximum(counts - 1, 0)]
        return _Location(centers[:, None].copy(), scales[:, None, None].copy())

    def _evaluate_points(self, points: Floats, rows: Floats, location: _Location) -> Floats:
        """Return f(m + L t) as (row, point, integral), with -inf for an invalid value."""
        results = np.empty((len(rows), len(points), self._count))
        registers, state = self._registers, self._context.state
        program = Routines(registers.prologue, registers.body, registers.inputs, registers.outputs)
        draws = DrawRows(state, self._state_indices, len(self._variables), rows, len(rows))
        grid = Grid(*location, points, len(points), *self._coordinates.shape)
        evaluate_grid(program, draws, grid, self._count, results)
        return results

    def _apply_rule(self, rule: Rule, rows: Floats, location: _Location) -> Floats:
        total = np.full((len(rows), self._count), -np.inf)
        block_size = max(_MAX_CHUNK_VALUES // total.size, 16)
        for start in range(0, len(rule.points), block_size):
            block = slice(start, start + block_size)
            values = self._evaluate_points(rule.points[block], rows, location)
            values += rule.log_weights[block, None]
            largest = np.maximum(values.max(axis=1), -np.finfo(float).max)
            values -= largest[:, None]
            total = np.logaddexp(total, largest + np.log(np.exp(values, out=values).sum(axis=1)))
        return np.asarray(total + np.log(np.diagonal(location.factors, 0, 1, 2)).sum(axis=2))

    def _locate_integrands(self, rows: Floats, first_row: int) -> _Location:
        """Return the centre and the scale of each integrand at each of `rows`."""
        centers = self._starts[np.arange(first_row, first_row + len(rows)) % len(self._starts)]
        factors = np.repeat(self._scales[None], len(rows), axis=0)
        best = np.concatenate([centers, np.full((len(rows), 1, self._count), -np.inf)], axis=1)
        active, stencil = np.arange(len(rows)), _build_stencil(self._dimension)
        scratch = np.empty((self._dimension + 1) * self._dimension)
        for _ in range(_MAX_NEWTON_STEPS):
            location = _Location(centers[active], factors[active])
            values = self._evaluate_points(stencil, rows[active], location)
            grid = Grid(*location, stencil, len(stencil), self._dimension, self._count)
            pending = np.zeros(len(active), np.int64)
            apply_newton_step(grid, values, active, len(active), best, pending, scratch)
            centers[active], factors[active] = location
            if not len(active := active[pending > 0]):
                return _Location(centers, factors)
        centers[active] = best[active, :-1]
        if self._dimension == 1:
            location = _Location(centers[active], factors[active])
            centers[active], factors[active] = self._bracket_modes(rows[active], location)
        return _Location(centers, factors)


@functools.cache
def _build_stencil(dimension: int) -> Floats:
    """Return 0, then ±eⱼ for each j, then ±(eⱼ + eₖ) for each j and k < j."""
    axes = np.eye(dimension)
    steps = [*axes, *(axes[j] + axes[k] for j in range(dimension) for k in range(j))]
    return np.array([np.zeros(dimension), *(sign * step for step in steps for sign in (1, -1))])


def _list_rules(dimension: int) -> list[Callable[[np.random.Generator], Rule]]:
    """Return rules in order of size. The last is only the reference for the others."""
    hermite_sizes = {1: (1, 3, 5, 9, 15), 2: (1, 3, 5, 9), 3: (1, 3, 4, 5), 4: (1, 3)}
    trapezoid_sizes = {1: (25, 49, 97, 193, 385), 2: (17, 27, 41)}
    rules = [_build_hermite_rule(size) for size in hermite_sizes.get(dimension, (1,))]
    rules += [_build_trapezoid_rule(size) for size in trapezoid_sizes.get(dimension, ())]
    if dimension == 3:
        rules += [_build_hermite_rule(8), _build_trapezoid_rule(13), _build_trapezoid_rule(17)]
    return [
        *(functools.partial(_build_product_rule, rule, dimension) for rule in rules),
        *(
            functools.partial(_draw_sobol_rule, size, dimension)
            for size in (128, 512, 2048, 8192)
            if dimension > 3
        ),
    ]


def compute_max_error(integral_count: int, tolerance: float = _TOLERANCE) -> float:
    return tolerance * math.sqrt(max(integral_count / 400, 1))


def measure_total_error(errors: Floats) -> float:
    """Return the root mean square error of the sum of `errors`, which are (row, integral)."""
    return math.sqrt(np.maximum(errors.sum(axis=1) ** 2, (errors**2).sum(axis=1)).mean())


@functools.cache
def _list_correction_rules(dimension: int) -> list[tuple[float, Rule]]:
    """Return a product rule and those that correct its tails, each with the sign of its log."""
    short_size, long_size, cross_size = _CORRECTED_SIZES[dimension]
    short, long = _build_trapezoid_rule(short_size), _build_trapezoid_rule(long_size)
    rules = [(1.0, multiply_rules([short] * dimension))]
    for axis, (sign, rule) in itertools.product(range(dimension), [(1.0, long), (-1.0, short)]):
        factors = [_build_hermite_rule(cross_size)] * dimension
        factors[axis] = rule
        rules.append((sign, multiply_rules(factors)))
    return rules


def multiply_rules(rules: list[Rule]) -> Rule:
    points, log_weights = (np.meshgrid(*x, indexing="ij") for x in zip(*rules, strict=True))
    return Rule(np.stack(points, axis=-1).reshape(-1, len(rules)), np.sum(log_weights, 0).ravel())


def _build_hermite_rule(size: int) -> Rule:
    points, weights = np.polynomial.hermite_e.hermegauss(size)
    return Rule(points, np.log(weights) + points**2 / 2)


def _build_trapezoid_rule(size: int) -> Rule:
    """Return the rule for t = 2 sinh(s), whose step shrinks and whose range grows with `size`."""
    s, step = np.linspace(-1, 1, size, retstep=True)
    # The long range of a large rule suits a beta or gamma node whose shape is far below 1.
    extent = max(math.log(size), 0.58 * math.sqrt(size)) - (0.6 if size < 25 else 0)
    return Rule(2 * np.sinh(extent * s), np.log(2 * extent * step * np.cosh(extent * s)))


def _build_product_rule(rule: Rule, dimension: int, _: np.random.Generator) -> Rule:
    return multiply_rules([rule] * dimension)


def _draw_sobol_rule(size: int, dimension: int, rng: np.random.Generator) -> Rule:
    """Return antithetic importance sampling from t = 3 sinh(s / 3), for standard normal s."""
    from scipy.stats import qmc

    s = ndtri(qmc.Sobol(dimension, seed=rng).random(size // 2).clip(1e-12, 1 - 1e-12))
    s = np.concatenate([s, -s])
    log_weights = (s**2 / 2 + math.log(2 * math.pi) / 2 + np.log(np.cosh(s / 3))).sum(axis=1)
    return Rule(3 * np.sinh(s / 3), log_weights - math.log(size))
