"""Whether a posterior has mass at a numerical limit, or where an exponential overflows.

Each variable is moved by itself from a chain's position, on an unbounded scale, until its density
has decayed or can no longer be evaluated. The limit is reached if the density has not decayed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.density.checks.node_densities import find_node, split_independent
from jagslite.density.checks.rays import MAX_EXPONENT, RayScanner
from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.library.limits import NumericalLimit

OVERFLOW = "the range of floating point numbers, 1e-308 to 1e+308, in an exponential or a power"
_MAX_INDEPENDENT_SETS = 8
_MAX_DROP = 20.0  # of the log density, after which no mass remains further out
_DISTANCES = 2.0 ** np.arange(-1, 64)
_BISECTION_COUNT = 40
_OVERFLOW_EXPONENT = 750.0  # exceeds |log x| for every finite float x other than 0
_BEYOND_EDGE = 1 + 1e-6
_MAX_STEP_AT_EDGE = 0.01  # of the log density; with a smaller one the overflow is harmless
_GRID_SIZE = 100  # points from the position to the limit
_MAX_EDGE_DENSITY = 0.02  # relative to the mean on the grid; a normal tail then has 0.2% beyond it


class ReachedLimit(NamedTuple):
    variable: int
    value: float
    description: str


def _build_path(
    dag: ExpressionGraph, variables: Ints, start: Floats
) -> Callable[[Floats], tuple[Floats, Floats]]:
    """Return a function from a displacement to the values of `variables` and a log Jacobian.

    A variable with one bound moves on the log scale, and one with two on the logit scale.
    """
    low, high = dag.low[variables], dag.high[variables]
    is_integer = dag.is_integer[variables] != 0
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    above, below = start - low + 0.5 * is_integer, high - start + 0.5 * is_integer

    def move(displacement: Floats) -> tuple[Floats, Floats]:
        factor = np.exp(displacement)
        fraction = 1 / (1 + below / (above * factor))
        kinds = [has_low & has_high, has_low, has_high]
        values = [low + (high - low) * fraction, low + above * factor, high - below / factor]
        jacobians = [np.log(fraction * (1 - fraction)), displacement, -displacement]
        moved = np.select(kinds, values, start + displacement)
        return np.where(is_integer, np.floor(moved), moved), np.select(kinds, jacobians, 0.0)

    return move


def _search_rays(
    scanner: RayScanner, variables: Ints, sign: float
) -> tuple[Mask, Floats, Floats] | None:
    """Return which rays have mass at a limit, the last valid values, and their limit ratios."""
    dag, evaluate_rays = scanner.dag, scanner.bind(variables)
    move = _build_path(dag, variables, scanner.position[dag.get_state_indices(variables)])

    max_exponent = np.full(len(variables), np.inf)

    def evaluate(distance: Floats) -> tuple[Floats, Floats, Floats]:
        values, log_jacobian = move(sign * distance)
        log_density, exponent, ratio = evaluate_rays(values)
        is_valid = (ratio < 1) & (exponent <= max_exponent)
        return np.where(is_valid, log_density + log_jacobian, np.nan), exponent, ratio

    inside, outside = np.zeros(len(variables)), np.full(len(variables), np.inf)
    initial, exponent, ratio = evaluate(inside)
    # As 0 · ∞ is 0 in the language, an overflow can give a wrong density that is finite.
    max_exponent[exponent < _OVERFLOW_EXPONENT] = _OVERFLOW_EXPONENT
    if (ratio >= 1).any():
        return ratio >= 1, move(inside)[0], ratio
    is_open = np.isfinite(initial)
    for distance in _DISTANCES:
        log_density = evaluate(np.where(is_open, distance, 0.0))[0]
        outside[is_open & ~np.isfinite(log_density)] = distance
        is_open &= np.isfinite(log_density) & (log_density > initial - _MAX_DROP)
        inside[is_open] = distance
        if not is_open.any():
            break
    has_edge = np.isfinite(outside)
    if not has_edge.any():
        return None
    inside, outside = inside * has_edge, np.where(has_edge, outside, 0.0)
    for _ in range(_BISECTION_COUNT):
        middle = (inside + outside) / 2
        is_valid = np.isfinite(evaluate(middle)[0])
        inside, outside = np.where(is_valid, middle, inside), np.where(is_valid, outside, middle)
    at_edge, exponent, ratio = evaluate(inside)
    max_exponent[:] = np.inf
    has_edge &= ~(np.abs(evaluate(outside * _BEYOND_EDGE)[0] - at_edge) < _MAX_STEP_AT_EDGE)
    values = move(sign * inside)[0]
    # Where the variable itself underflows, as under dgamma(0.001, 0.001), its draws round to 0.
    overflows = (exponent > MAX_EXPONENT) & (np.abs(np.log(np.abs(values))) < MAX_EXPONENT / 2)
    is_numerical = has_edge & (overflows | (ratio > 0.5))
    if not is_numerical.any():
        return None
    grid = np.array([evaluate(inside * t)[0] for t in np.linspace(0, 1, _GRID_SIZE)])
    weights = np.nan_to_num(np.exp(grid - np.nanmax(grid, axis=0, initial=-np.inf)))
    has_mass = weights[-1] > _MAX_EDGE_DENSITY * weights.mean(axis=0)
    return is_numerical & has_mass, values, ratio


def find_reached_limit(scanner: RayScanner, variables: Ints) -> ReachedLimit | None:
    """Return one of `variables` whose density, given the others, has mass at a limit."""
    dag = scanner.dag
    for members in split_independent(dag, scanner.log_densities, variables, _MAX_INDEPENDENT_SETS):
        for sign in (1.0, -1.0):
            result = _search_rays(scanner, members, sign)
            if result and result[0].any():
                k = int(result[0].argmax())
                limit = result[2][k] > 0.5 and _select_limit(scanner, members[k:][:1], result[1][k])
                return ReachedLimit(
                    int(members[k]), result[1][k], limit.description if limit else OVERFLOW
                )
    return None


def find_visited_limit(
    scanner: RayScanner, variables: Ints, positions: Floats
) -> ReachedLimit | None:
    """Return one of `variables` that takes a node to its limit at one of `positions`.

    Near a limit, rounding error can make the conditional density look as if it had decayed.
    """
    dag = scanner.dag
    for members in split_independent(dag, scanner.log_densities, variables, _MAX_INDEPENDENT_SETS):
        evaluate_rays = scanner.bind(members)
        for values in positions[:, dag.get_state_indices(members)]:
            if (is_reached := evaluate_rays(values)[2] > 0.5).any():
                k = int(is_reached.argmax())
                limit = _select_limit(scanner, members[k:][:1], values[k])
                return ReachedLimit(int(members[k]), values[k], limit.description)
    return None


def _select_limit(scanner: RayScanner, variable: Ints, value: float) -> NumericalLimit:
    """Return the limit that is closest to being exceeded when `variable` has `value`."""
    ratios = scanner.compute_limit_ratios(variable, value)
    return scanner.limits[int(np.argmax(ratios))]


def build_limit_error(latent: list[Factor], reached: ReachedLimit) -> ModelError:
    factor, label = find_node(latent, reached.variable)
    cause = (
        f"the posterior of `{label}` reaches a numerical limit at `{label}` = "
        f"{reached.value:.3g}, and would be truncated there. The limit is on {reached.description}"
    )
    fix = f"Give `{label}` a narrower prior, or bound it with `T(,)`."
    if factor.distribution.spec.is_improper:
        fix = f"With a flat prior the posterior may not be proper. Give `{label}` a proper prior."
    return ModelError(cause, factor.relation.position, fix)
