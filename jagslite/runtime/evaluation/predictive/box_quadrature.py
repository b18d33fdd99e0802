"""Quadrature over a rectangle, for integrands that adaptive quadrature cannot follow.

The activity centre of an undetected animal can be anywhere but near a trap, so its density has
several modes and is flat in between. A product Gauss-Legendre rule covers the whole rectangle.
Its points do not depend on the integrand, so all the integrals share their common expressions.
An integrand that is too narrow for the largest rule keeps the adaptive one.
"""

import numpy as np
from scipy.special import logit

from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats, Ints
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.quadrature import (
    Integrals,
    Rule,
    compute_max_error,
    measure_total_error,
    multiply_rules,
)

_SIZES = 8, 12, 16, 22, 30, 42, 60, 84  # of each axis; each rule is checked against the next
_PILOT_ROW_COUNT = 8
_MAX_INTEGRAL_ERROR = 0.005  # of the logarithm of one integral, by the last rule but one


class BoxIntegrals:
    """The integrals of `adaptive`, whose two coordinates are the logits of bounded nodes.

    `integrands` are the same integrands, as functions of the one pair `coordinates`.
    """

    def __init__(self, adaptive: Integrals, integrands: Expr, coordinates: Ints) -> None:
        self._adaptive, self._integrands, self._coordinates = adaptive, integrands, coordinates
        self._is_fixed = np.zeros(len(integrands.refs), bool)
        self._fixed: tuple[Integrals, Rule] | None = None
        self.relative_error = np.inf

    def select_rule(self, draws: DrawTable) -> int:
        """Choose the rules for `draws`, and return the number of operations for each draw."""
        fixed, weights = self._build_fixed_integrals(self._integrands), self._adaptive.weights
        pilot, max_error = draws.thin_draws(_PILOT_ROW_COUNT), compute_max_error(len(weights))
        values = [fixed.apply_fixed_rule(_build_rule(_SIZES[0]), pilot)]
        for size in _SIZES[1:]:
            values.append(fixed.apply_fixed_rule(_build_rule(size), pilot))
            errors = np.where(values[-2] == values[-1], 0.0, np.abs(values[-2] - values[-1]))
            self._is_fixed = errors.max(axis=0) < _MAX_INTEGRAL_ERROR
            if self._is_fixed.all():
                break
        is_fixed, cost, self.relative_error = self._is_fixed, 0, 0.0
        if is_fixed.any():
            for size, value in zip(_SIZES, values, strict=False):  # noqa: B007
                errors = np.where(value == values[-1], 0.0, value - values[-1]) * weights
                if measure_total_error(errors[:, is_fixed]) <= max_error:
                    break
            self._fixed = self._build_fixed_integrals(self._integrands[is_fixed]), _build_rule(size)
            cost += size**2 * self._fixed[0].operand_count
        if not is_fixed.all():
            self._remaining = self._adaptive.take_integrals(np.flatnonzero(~is_fixed))
            cost += self._remaining.select_rule(draws)
            self.relative_error = self._remaining.relative_error
        return cost

    def integrate_rows(self, draws: DrawTable) -> Floats:
        """Return the log of each integral, as (row, integral)."""
        results = np.empty((draws.row_count, len(self._is_fixed)))
        if self._fixed:
            integrals, rule = self._fixed
            results[:, self._is_fixed] = integrals.apply_fixed_rule(rule, draws)
        if not self._is_fixed.all():
            results[:, ~self._is_fixed] = self._remaining.integrate_rows(draws)
        return results

    def _build_fixed_integrals(self, integrands: Expr) -> Integrals:
        starts, weights = np.zeros((1, 2, 1)), np.ones(len(integrands.refs))
        return Integrals(integrands, self._coordinates[:, None], starts, weights)


def _build_rule(size: int) -> Rule:
    """Return the rule in u = logit(p), for Gauss-Legendre points p in the unit square."""
    points, weights = np.polynomial.legendre.leggauss(size)
    p = (points + 1) / 2
    return multiply_rules([Rule(logit(p), np.log(weights / (2 * p * (1 - p))))] * 2)
