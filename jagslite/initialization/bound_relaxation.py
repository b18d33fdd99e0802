"""A central position for priors that bound each other, whose own support points are tied."""

from collections.abc import Callable

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.graph.arrays import Factor
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext

_ITERATION_COUNT = 300
_STEP_FRACTIONS = (1.0, 0.1, 0.01, 0.001)  # the middle of vague bounds may have no likelihood


def spread_mutually_bounded(
    latent: list[Factor],
    variables: Ints,
    center: Floats,
    is_movable: Mask,
    context: ChainContext,
    compute_log_density: Callable[[Floats], float],
) -> Floats:
    """Return `center`, which has a value for each of `variables`, or a point of higher density.

    Each node moves repeatedly towards the middle of its bounds, so a sequence ends evenly spaced.
    """
    factors = [factor for factor in latent if factor.is_mutually_bounded]
    if not factors:
        return center
    dag, nodes = factors[0].x.dag, np.concatenate([factor.x.refs for factor in factors])
    bounds = [
        (factor.x.wrap_operand(np.array([default])) if bound is None else bound)
        .broadcast_to((len(factor),))
        .refs
        for side, default in enumerate((-np.inf, np.inf))
        for factor in factors
        for bound in [factor.censoring_bounds and factor.censoring_bounds[side]]
    ]
    registers = Registers(Program(Expr(dag, np.concatenate(bounds)), variables), context)
    registers.inputs[:] = center
    registers.run(registers.prologue)
    position, indices = registers.inputs, variables.searchsorted(nodes)
    for _ in range(_ITERATION_COUNT):
        low, high = registers.run(registers.body).reshape(2, -1)
        with np.errstate(invalid="ignore"):
            middle = (low + high) / 2
        goal = np.where(np.isfinite(middle), middle, np.clip(center[indices], low + 1, high - 1))
        position[indices] += (goal - position[indices]) / 2 * is_movable[indices]
    candidates = [center + fraction * (position - center) for fraction in _STEP_FRACTIONS]
    return max([*candidates, center], key=compute_log_density)
