"""Transforms in which one coordinate is a function of a product that the data determine.

Large thinned counts determine x·exp(s) closely, where x is a rate or a probability and s is the log
of the other factors. That ridge is curved in the usual coordinates, and straight in u, where

    x = u − s                                   if x is real, and so on the log scale already,
    log x = u − s                               if 0 < x,
    log(x/h) = −softplus(−k·(u − s))/k          if 0 < x < h.

The last is u − s until x is close to h. As s does not depend on x, the Jacobian is ∂x/∂u.

If every factor has a bound, 0 < xₖ < hₖ, the ridge is straight up to the bounds. With the distances
aₖ = −log(xₖ/hₖ), the coordinates are u₀ = log Σa and uₖ = log(aₖ/a₀), and the Jacobian is ∏ aₖxₖ.
"""

import math

import numpy as np

from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.transform import Transform
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.functions import exp, log_primitive, log_sum_exp, minimum, softplus
from jagslite.ir.refs import ZERO
from jagslite.jit.pointers import Ints
from jagslite.library.special import log1p

_SHARPNESS = 20.0  # k
_MIN_DISTANCE = 1e-15  # of aₖ, so that xₖ does not round to hₖ


class ProductTransform(Transform):
    """`pivot` is x and `shift` is s. x must be unbounded, or have the lower bound 0."""

    def __init__(
        self, latent: LatentNodes, terms: Terms, variables: Ints, pivot: int, shift: Expr
    ) -> None:
        self._pivot, self._shift = pivot, shift
        super().__init__(latent, terms, variables)

    def _add_real(self, x: Expr) -> None:
        pivot, others = self._split_pivot(x)
        if others.refs.size:
            super()._add_real(others)
        if pivot.refs.size:
            self._define(pivot, self._create_coordinates(pivot, pivot + self._shift) - self._shift)

    def _add_half_line(self, x: Expr) -> None:
        pivot, others = self._split_pivot(x)
        if others.refs.size:
            super()._add_half_line(others)
        if pivot.refs.size:
            u = self._create_coordinates(pivot, log_primitive(pivot) + self._shift)
            self._define_logarithm(pivot, u - self._shift)

    def _add_interval(self, x: Expr) -> None:
        pivot, others = self._split_pivot(x)
        if others.refs.size:
            super()._add_interval(others)
        if pivot.refs.size:
            log_high = math.log(self.dag.high[self._pivot])
            log_fraction = log_primitive(pivot) - log_high
            inverse = log_fraction - log1p(-exp(_SHARPNESS * log_fraction)) * (1 / _SHARPNESS)
            t = _SHARPNESS * (self._create_coordinates(pivot, inverse + self._shift) - self._shift)
            self._define_logarithm(pivot, log_high - softplus(-t) * (1 / _SHARPNESS))
            self._jacobian.append(-softplus(t))

    def _split_pivot(self, x: Expr) -> tuple[Expr, Expr]:
        return x[x.refs == self._pivot], x[x.refs != self._pivot]

    def _define_logarithm(self, x: Expr, log_x: Expr) -> None:
        self._define(x, exp(log_x))
        self._define(log_primitive(x), log_x)
        self._jacobian.append(log_x)


class BoundedProductTransform(Transform):
    """`factors` are the xₖ."""

    def __init__(self, latent: LatentNodes, terms: Terms, variables: Ints, factors: Ints) -> None:
        self._factors = factors
        super().__init__(latent, terms, variables)

    def _add_interval(self, x: Expr) -> None:
        if (others := x[~np.isin(x.refs, self._factors)]).refs.size:
            super()._add_interval(others)
        x = Expr(self.dag, self._factors)
        log_high = np.log(self.dag.high[self._factors])
        distances = log_high - log_primitive(x)
        total = self._create_coordinates(x[:1], log_primitive(distances.sum()).reshape(1))
        ratios = log_primitive(distances[1:]) - log_primitive(distances[:1])
        ratios = self._create_coordinates(x[1:], ratios)
        ratios = Expr(self.dag, np.concatenate([[ZERO], ratios.refs]))
        log_distances = total + ratios - log_sum_exp(ratios)
        log_x = log_high + minimum(-exp(log_distances), -_MIN_DISTANCE)
        self._define(x, exp(log_x))
        self._define(log_primitive(x), log_x)
        self._jacobian += [log_distances, log_x]
