"""The non-centred coordinate of a random effect that is confined to an interval (a, b).

Without bounds, an effect is x = m + s·z; see `noncentering`. With the standardised distances
d = (m − a)/s and e = (b − m)/s, and f = softplus, the bounded effect is

    x = m + s·(v + f(−d − v) − f(v − e)),    v = z + c(d) − c(e).

That is a bijection from the real line to (a, b). It is the unbounded form where both bounds are
many s from m, a logarithm near one bound, and a logit if b − a is small against s. The offset c
puts z = 0 at a distance of about s·r from a bound, where r − 1/r = d: the mode of log(x − a) under
a normal density. So z keeps a spread near 1 whatever s is, also if m lies outside the interval.
"""

from typing import Any, NamedTuple

import numpy as np

from jagslite.ir.expr import Expr, apply_piecewise, primitive, reciprocal
from jagslite.ir.functions import exp, softplus
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.library.elementwise import arcsinh
from jagslite.library.special import log1mexp
from jagslite.library.specs import Formula

MIN_DISTANCE = float(np.finfo(float).tiny)  # from a bound of 0
# This exceeds half the spacing of the doubles at any bound. Below 1 it gives the nearest double,
# as an exact draw does.
_RELATIVE_MARGIN = 0.6 * float(np.finfo(float).eps)


@jit_helper(forceinline=True)
def compute_bound_margin(bound: Any) -> Any:
    """Return the smallest distance of a variable from `bound`, a number or an array."""
    return MIN_DISTANCE + _RELATIVE_MARGIN * abs(bound)


@primitive(hull=(1, 3), partials=lambda y, x, low, high: [1.0, 0.0, 0.0])
def _clip_rounding_error(x: float, low: float, high: float) -> float:
    return low if x < low else high if x > high else x


def keep_inside(x: Expr, low: Floats, high: Floats) -> Expr:
    """Return `x`, moved strictly between `low` and `high` where rounding has put it outside."""
    low_margin, high_margin = (
        np.where(np.isfinite(bound), compute_bound_margin(bound), 0.0) for bound in (low, high)
    )
    return apply_piecewise(
        np.isfinite(low) | np.isfinite(high),
        _clip_rounding_error,
        lambda x, *_: x,
        x,
        x.wrap_operand(low + low_margin),
        x.wrap_operand(high - high_margin),
    )


def compute_interval_precision(low: Floats, high: Floats) -> Floats:
    """Return a precision to add to 1/s², so that s never exceeds the width of the interval."""
    return np.asarray((high - low) ** -2.0)


class BoundedEffects(NamedTuple):
    """The map between z and (x − m)/s. Any element of `low` or `high` may be infinite."""

    center: Expr  # m
    scale: Expr  # s
    low: Floats
    high: Floats

    def standardize_effects(self, z: Expr) -> tuple[Expr, Expr]:
        """Return (x − m)/s, and the logarithm of its derivative in `z`."""
        v = z + self._build_offset()
        below = self._apply_to_finite(self.low, lambda d, v: softplus(-d - v), self.center, v)
        above = self._apply_to_finite(self.high, lambda d, v: softplus(d + v), self.center, v)
        origin = z.wrap_operand(np.zeros(z.shape))
        log_fraction = self._apply_to_finite(self.high - self.low, log1mexp, origin)
        return v + below - above, log_fraction - below - above

    def build_correction(self, x: Expr) -> Expr:
        """Return z − (x − m)/s as a function of the effects `x`."""
        above_low = self._apply_to_finite(self.low, lambda d: log1mexp(-d), x)
        below_high = self._apply_to_finite(self.high, log1mexp, x)
        return above_low - below_high - self._build_offset()

    def _build_offset(self) -> Expr:
        """Return c(d) − c(e)."""
        from_low = self._apply_to_finite(self.low, _build_bound_offset, self.center)
        return from_low - self._apply_to_finite(
            self.high, lambda d: _build_bound_offset(-d), self.center
        )

    def _apply_to_finite(self, bound: Floats, formula: Formula, x: Expr, *rest: Expr) -> Expr:
        """Return formula((x − bound)/s, *rest) where `bound` is finite, and 0 elsewhere."""
        result, mask = x.wrap_operand(np.zeros(len(bound))), np.isfinite(bound)
        if mask.any():
            distance = (x[mask] - bound[mask]) * reciprocal(self.scale[mask])
            result.refs[mask] = formula(distance, *(y[mask] for y in rest)).refs
        return result


def _build_bound_offset(distance: Expr) -> Expr:
    """Return the c for which softplus(d + c) = r, where r − 1/r is the `distance` d."""
    log_r = arcsinh(0.5 * distance)
    return exp(-log_r) + log1mexp(-exp(log_r))
