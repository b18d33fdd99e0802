"""A numerical test of whether a density is continuous where a comparison switches.

Two random positions at which the comparison differs are bisected until they nearly coincide. The
terms that read the comparison must then be nearly equal at both. Comparisons that were created
together come from one formula, so a few stand for all.
"""

import numpy as np

from jagslite.density.checks.node_densities import Evaluator
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.jit.pointers import Floats, Ints
from jagslite.planner.state import PlannerState

_SAMPLE_SIZE, _MAX_TESTED_BATCH_COUNT = 3, 12
_SCALES = np.geomspace(0.5, 5000, 13).repeat(8)  # of the positions; a switch may be far from 0
_BISECTION_COUNT, _MAX_SEGMENT_COUNT = 50, 4
_RELATIVE_TOLERANCE = 1e-7


def select_kinks(state: PlannerState, comparisons: Ints) -> Ints:
    """Return the `comparisons` at which the density seems to have no jump."""
    dag, rng = state.dag, np.random.default_rng(0)
    batches = np.unique(dag.batch[comparisons])
    is_sampled = len(batches) > _MAX_TESTED_BATCH_COUNT  # as in a recurrence; all must then agree
    kinks = [NO_NODES]
    for batch in rng.choice(batches, _MAX_TESTED_BATCH_COUNT) if is_sampled else batches:
        members = comparisons[dag.batch[comparisons] == batch]
        sample = rng.choice(members, min(_SAMPLE_SIZE, len(members)), replace=False)
        jumps = np.array([_measure_jump(state, node, rng) for node in sample])
        if (jumps <= _RELATIVE_TOLERANCE).any() and not (jumps > _RELATIVE_TOLERANCE).any():
            kinks.append(members)
        elif is_sampled:
            return NO_NODES
    return comparisons if is_sampled else np.concatenate(kinks)


def _measure_jump(state: PlannerState, comparison: int, rng: np.random.Generator) -> float:
    """Return the relative change of the density where `comparison` switches, or else NaN."""
    dag, node = state.dag, np.array([comparison])
    terms = state.terms.select_dependent(node)
    variables = dag.variables[dag.mark_ancestors(terms.refs)[dag.variables]]
    is_moved = dag.mark_ancestors(node)[variables] & (dag.is_integer[variables] == 0)
    switch, density = (Evaluator(dag, x, np.zeros(0)) for x in (node, terms.build_sum().refs))

    def evaluate(evaluator: Evaluator, values: Floats) -> float:
        evaluator.assign(variables, values)
        return float(evaluator.evaluate()[0])

    segment_count = 0
    for scale in _SCALES:
        start = _draw_values(dag, variables, _SCALES[0], rng)
        end = np.where(is_moved, _draw_values(dag, variables, scale, rng), start)
        if (initial := evaluate(switch, start)) + evaluate(switch, end) != 1:
            continue
        for _ in range(_BISECTION_COUNT):
            middle = 0.5 * (start + end)
            start, end = (middle, end) if evaluate(switch, middle) == initial else (start, middle)
        values = np.array([evaluate(density, start), evaluate(density, end)])
        if np.isfinite(values).all():
            return float(np.ptp(values) / (1 + np.abs(values).max()))
        if np.isfinite(values).any():
            return np.inf
        if (segment_count := segment_count + 1) == _MAX_SEGMENT_COUNT:
            break
    return np.nan


def _draw_values(
    dag: ExpressionGraph, variables: Ints, scale: float, rng: np.random.Generator
) -> Floats:
    """Return values within the bounds of `variables`, about `scale` from a bound or from 0."""
    (low, high), z = dag.get_bounds(variables), scale * rng.normal(size=len(variables))
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    choices = [low + (high - low) * rng.random(len(z)), low + np.abs(z), high - np.abs(z)]
    values = np.select([has_low & has_high, has_low, has_high], choices, z)
    return np.where(dag.is_integer[variables] != 0, np.rint(values), values)
