"""Moves that spread the initial values of the top-level parameters over their priors.

A variable moves by up to 2 on the logit scale if it has two bounds, and by up to 1.5 on the log
scale if it has one. An unbounded variable moves far enough to change its sign, but by no more than
twice its prior scale. A discrete scalar with few values takes any of them.
"""

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.jit.pointers import Floats, Ints

_MAX_RELATION_SIZE = 32  # larger relations hold random effects or latent states
_MAX_VALUE_COUNT = 1000
_LOGIT_WIDTH, _LOG_WIDTH, _MIN_REAL_WIDTH = 2.0, 1.5, 2.0
_SIGN_CHANGE_RATIO = 3.0  # of the width to |x|, so that a third of the moves change the sign
_PRECISION_FAMILIES = ("dnorm", "dt")


def is_top_level(factor: Factor) -> bool:
    """Return whether `factor` holds scalars whose prior depends on no other node."""
    return not factor.distribution.spec.rank and all(
        parent.is_constant for parent in factor.get_parents()
    )


def collect_prior_scales(dag: ExpressionGraph, latent: list[Factor]) -> Floats:
    """Return, for each state index, the constant scale of a normal or t prior, or infinity."""
    scales = np.full(len(dag.variables), np.inf)
    for factor in latent:
        if factor.distribution.spec.name in _PRECISION_FAMILIES:
            precisions = factor.distribution.parameters[1].values.ravel()
            scales[dag.get_state_indices(factor.x.refs.ravel())] = np.fmin(precisions**-0.5, np.inf)
    return scales


class Dispersion:
    """The moves of those `chain_variables` that are top-level scalars of small relations."""

    def __init__(self, dag: ExpressionGraph, latent: list[Factor], chain_variables: Ints) -> None:
        factors = [f for f in latent if len(f) <= _MAX_RELATION_SIZE and is_top_level(f)]
        factors = [f for f in factors if len(f) == 1 or not f.distribution.spec.discrete]
        variables = np.concatenate([NO_NODES, *(f.x.refs.ravel() for f in factors)])
        variables = variables[dag.build_mask(chain_variables)[variables]]
        is_count = dag.is_integer[variables] != 0
        is_count &= ~(dag.high[variables] - dag.low[variables] < _MAX_VALUE_COUNT)
        self.variables = variables = variables[~is_count]
        self.state_indices = dag.get_state_indices(variables)
        self._low, self._high = dag.low[variables], dag.high[variables]
        self._is_integer = dag.is_integer[variables] != 0
        self._prior_scales = collect_prior_scales(dag, factors)[self.state_indices]

    def move_values(self, x: Floats, steps: Floats, fractions: Floats) -> Floats:
        """Return `x` moved by each of `fractions` of `steps`, which lie between −1 and 1."""
        low, high, scaled = self._low, self._high, fractions[:, None] * steps
        above, below = x - low, high - x
        width = np.maximum(_SIGN_CHANGE_RATIO * np.abs(x), _MIN_REAL_WIDTH)
        moved = x + scaled * np.minimum(width, 2 * self._prior_scales)
        # A truncated normal prior may be much narrower than the distance to its bound.
        max_width = 2 * self._prior_scales / np.minimum(above, below)
        ratio = np.exp(scaled * np.minimum(_LOG_WIDTH, max_width))
        moved = np.where(np.isfinite(low), low + above * ratio, moved)
        moved = np.where(np.isfinite(high), high - below * ratio, moved)
        odds = above / below * np.exp(scaled * np.minimum(_LOGIT_WIDTH, max_width))
        moved = np.where(np.isfinite(high - low), low + (high - low) / (1 + 1 / odds), moved)
        uniform = low + np.floor((high - low + 1) * (1 + steps) / 2)
        return np.where(self._is_integer, np.where(fractions[:, None] == 1, uniform, x), moved)
