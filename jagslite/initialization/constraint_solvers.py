"""Moves of many variables at once, for constraints that a local search cannot satisfy.

Each changes the state of a chain so that fewer terms of the log density are infinite.
"""

from typing import Any

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.density.checks.node_densities import wrap_terms
from jagslite.density.comparison_slacks import find_comparison_slacks
from jagslite.density.constraints import are_inequality_constraints, mark_flagged_ancestors
from jagslite.ir.algebra import Terms, build_single_ref_rows, expand_products
from jagslite.ir.expr import Expr, get_operand
from jagslite.ir.functions import exp, split_affine
from jagslite.ir.refs import ONE
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext

_MAX_COMPONENT_SIZE = 6  # variables that are redrawn together
_MAX_FAILED_DRAWS = 30_000  # in a row; enough for a region with 0.03% of the prior
_MAX_FAILED_OPERANDS = 3e8
_SCALE_GROWTH = 0.02  # of the log scale in each draw, so that near solutions come first
_MAX_SCALE = 1e4  # of the draws of a variable without bounds or a known prior scale
_MAX_TOTAL_MARGIN = 4.0  # the sum of the slacks that the linear program asks for


def build_slacks(terms: Terms) -> tuple[Ints, Ints]:
    """Return the indices of the terms that are inequalities, and the ref of each one's slack.

    These are explicit constraints, and logarithms of comparisons, whose indices may repeat. A slack
    1 − exp(x), as under a log link, is replaced by −x, which may be linear.
    """
    dag, explicit = terms.dag, np.flatnonzero(are_inequality_constraints(terms))
    slacks = dag.get_operands(terms.right[explicit])
    scale, inner, offset = split_affine(Expr(dag, slacks))
    is_exponential = exp.matches(inner) & (scale == -offset) & (scale < 0)
    slacks[is_exponential] = (-get_operand(inner[is_exponential])).refs
    indices, comparison_slacks, _ = find_comparison_slacks(terms)
    return np.concatenate([explicit, indices]), np.concatenate([slacks, comparison_slacks])


class ViolationFinder:
    """Evaluates which of `terms` are not finite at the current state of `context`."""

    def __init__(self, terms: Terms, context: ChainContext) -> None:
        self.terms, self.context = terms, context
        self._registers = Registers(Program(terms.build_term_values()), context)

    def mark_violations(self) -> Mask:
        return ~np.isfinite(self._registers.run(self._registers.prologue))


def sort_arrays(finder: ViolationFinder, arrays: list[Ints]) -> None:
    """Sort the values of each of `arrays`, in either direction, if that violates fewer terms."""
    dag, state = finder.terms.dag, finder.context.state
    is_violated = finder.mark_violations()
    is_candidate, min_count = (
        dag.mark_ancestors(finder.terms.take(is_violated).refs),
        is_violated.sum(),
    )
    for array in arrays:
        if len(array) < 2 or not is_candidate[array].any():
            continue
        indices = dag.get_state_indices(array)
        best, ascending = state[indices], np.sort(state[indices])
        for trial in (ascending, ascending[::-1]):
            if ((dag.low[array] < trial) & (trial < dag.high[array])).all():
                state[indices] = trial
                if (count := finder.mark_violations().sum()) < min_count:
                    best, min_count = trial, count
        state[indices] = best


def redraw_components(
    finder: ViolationFinder, variables: Ints, prior_scales: Floats, rng: np.random.Generator
) -> None:
    """Redraw small groups of continuous `variables` until their violated terms are finite.

    This is rejection sampling, for all groups at once. It serves terms that read the variables
    through rounding or an index, such as a habitat mask, and so give no direction to move in.
    """
    dag, state = finder.terms.dag, finder.context.state
    terms = finder.terms.take(finder.mark_violations())
    is_integer = dag.is_integer[variables] != 0
    terms = terms.drop(terms.intersect_mask(dag.mark_descendants(variables[is_integer])))
    # An inequality with a continuous slack gives the local search a direction.
    inequalities, slacks = build_slacks(terms)
    slack_terms = wrap_terms(dag, slacks)
    is_flat = mark_flagged_ancestors(terms.drop(inequalities) + slack_terms)
    variables = variables[is_flat[variables]]
    if not len(variables):
        return
    labels = np.arange(1, len(variables) + 1)
    for _ in range(_MAX_COMPONENT_SIZE):
        labels = np.maximum(labels, terms.find_max_neighbor_priority(variables, labels))
    # A label that has not spread over its connected component marks a part of a large one.
    is_small = np.bincount(labels) <= _MAX_COMPONENT_SIZE
    is_small[labels[terms.find_max_neighbor_priority(variables, labels) > labels]] = False
    is_small[terms.find_max_neighbor_priority(variables, labels)[~is_small[labels]]] = False
    variables, labels = variables[is_small[labels]], labels[is_small[labels]] - 1
    if not len(variables):
        return
    terms, term_labels = terms.group_by_dependency(variables, labels)
    terms, term_labels = terms.take(term_labels >= 0), term_labels[term_labels >= 0]
    finder, indices = ViolationFinder(terms, finder.context), dag.get_state_indices(variables)
    origin, low, high = state[indices], dag.low[variables], dag.high[variables]
    max_log_scale = np.log(np.minimum(3 * prior_scales[indices], _MAX_SCALE))
    max_failed_count = min(_MAX_FAILED_DRAWS, _MAX_FAILED_OPERANDS / (terms.count_operands() + 1))
    is_open, failed_count, draw_count = np.ones(len(variables), bool), 0, 0
    while is_open.any() and failed_count < max_failed_count:
        k, draw_count = np.flatnonzero(is_open), draw_count + 1
        log_scale = np.minimum(_SCALE_GROWTH * draw_count, max_log_scale[k])
        log_scale -= rng.random() ** 2 * np.maximum(log_scale, 1.0)
        trial = origin[k] + np.exp(log_scale) * rng.standard_normal(len(k))
        uniform = low[k] + (high[k] - low[k]) * rng.random(len(k))
        # Every other draw is local, in case the bounds are far wider than the region.
        trial = np.where(np.isfinite(uniform) & bool(draw_count % 2), uniform, trial)
        state[indices[k]] = np.where((low[k] < trial) & (trial < high[k]), trial, origin[k])
        is_open = np.bincount(term_labels, finder.mark_violations(), len(is_small))[labels] > 0
        failed_count = failed_count + 1 if is_open.sum() == len(k) else 0
    state[indices[is_open]] = origin[is_open]


def solve_linear_constraints(finder: ViolationFinder, variables: Ints, min_count: int) -> bool:
    """Satisfy the linear inequalities in the continuous `variables`, if `min_count` are violated.

    One linear program finds the largest margin t by which every inequality and bound can hold.
    Another finds the nearest position, in the 1-norm, with the margin t/2. Returns whether the
    position changed.
    """
    dag, state, terms = finder.terms.dag, finder.context.state, finder.terms
    inequalities, slacks = build_slacks(terms)
    is_violated = finder.mark_violations()[inequalities]
    variables = variables[dag.is_integer[variables] == 0]
    if is_violated.sum() < min_count or not len(variables):
        return False
    expansion = expand_products(dag, build_single_ref_rows(slacks), len(slacks), max_depth=6)
    if not expansion:
        return False
    (row, weight, left, right), offsets = expansion
    is_linear = np.bincount(row, (left != ONE) | ~np.isin(right, variables), len(slacks)) == 0
    if (is_violated & is_linear).sum() < min_count:
        return False
    from scipy import optimize, sparse

    selected = is_linear[row]
    variables, column = np.unique(right[selected], return_inverse=True)
    size, indices = len(variables), dag.get_state_indices(variables)
    entries = weight[selected], (row[selected], column)
    identity = sparse.identity(size, format="csr")
    matrix = sparse.vstack([sparse.csr_matrix(entries, (len(slacks), size)), identity, -identity])
    # Each row requires matrix · x + offset ≥ t.
    offsets = np.where(is_linear, offsets, np.inf)
    offsets = np.concatenate([offsets, -dag.low[variables], dag.high[variables]])
    rows = np.flatnonzero(np.isfinite(offsets))
    bounded: Any = matrix.tocsr()[rows]
    current = bounded @ state[indices] + offsets[rows]

    def minimize(costs: Floats, blocks: list[Any], limits: Floats, bounds: Any) -> Floats | None:
        constraints: Any = sparse.hstack(blocks)
        result = optimize.linprog(costs, constraints, limits, bounds=bounds)
        return np.asarray(result.x) if result.success else None

    bounds = [(None, None)] * size + [(0, _MAX_TOTAL_MARGIN / size)]
    costs = np.append(np.zeros(size), -1.0)
    widest = minimize(costs, [-bounded, np.ones((len(rows), 1))], current, bounds)
    if widest is None or widest[-1] <= 0:
        return False
    nearest = minimize(np.ones(2 * size), [-bounded, bounded], current - widest[-1] / 2, (0, None))
    state[indices] += widest[:size] if nearest is None else nearest[:size] - nearest[size:]
    return True
