"""Find held-out sets that alone keep a top-level node away from some of its values.

The observation next to a sharp change point is one, and so is the largest under `dunif(0, theta)`.
No posterior draw has such a value, so importance sampling misses it and Pareto k does not show it.
Each node on which the likelihood depends discontinuously is therefore moved a little, at a sample
of the draws. A set is flagged if a moved state is plausible without it, and implausible with it.
"""

import numpy as np
from scipy import sparse

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr
from jagslite.ir.functions import require_nonnegative, require_positive
from jagslite.jit.pointers import Ints, Mask
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.terms import ModelTerms, NodeKind
from jagslite.runtime.evaluation.predictive.units import NO_SET

_ROW_COUNT, _MAX_EVALUATED_TERMS = 64, 5_000_000
_INTEGER_STEPS = np.array([1.0, 2.0])
_RANGE_STEPS = np.array([0.125, 0.25, 0.5, 1.0])  # as fractions of the range of the draws
_MIN_LOG_WEIGHT = 5.0  # a state with so large an importance weight is too rarely drawn
_MAX_MISSED_PROBABILITY = 0.03


def find_discontinuous_variables(terms: ModelTerms, is_local: Mask) -> Ints:
    """Return the top-level scalars that are integers, or that reach a jump of the likelihood."""
    dag = terms.dag
    constraints = np.isin(dag.code[: len(dag)], [require_nonnegative.code, require_positive.code])
    jumps = np.append(dag.find_nodes_with_flags(op.DISCONTINUOUS), np.flatnonzero(constraints))
    in_likelihood = dag.mark_ancestors(terms.refs[: terms.observation_count])
    is_discontinuous = dag.mark_ancestors(jumps[in_likelihood[jumps]])[terms.variables]
    is_discontinuous |= dag.is_integer[terms.variables] != 0
    is_scalar = (np.diff(terms.node_starts) == 1) & (terms.kinds != NodeKind.FIXED) & ~is_local
    variables = terms.variables[is_discontinuous & is_scalar[terms.variable_nodes]]
    max_count = max(_MAX_EVALUATED_TERMS // (8 * _ROW_COUNT * len(terms.refs)), 2)
    return np.asarray(variables[:max_count])


def flag_decisive_sets(
    terms: ModelTerms, term_sets: Ints, variables: Ints, term_indices: Ints, draws: DrawTable
) -> Mask:
    """Return a mask of the sets. `term_indices` are the terms that read any of `variables`."""
    dag, sets = terms.dag, term_sets[term_indices]
    is_flagged = np.zeros(term_sets.max() + 1, bool)
    if not len(variables):
        return is_flagged
    rows = draws.thin_draws(_ROW_COUNT).get_rows(draws.variables)
    states = [rows]
    for variable, column in zip(variables, draws.variables.searchsorted(variables), strict=True):
        extent = np.ptp(draws.values[:, :, column])
        steps = _INTEGER_STEPS if dag.is_integer[variable] else extent * _RANGE_STEPS
        for step in (*steps, *-steps):
            moved = rows[:, column] + step
            is_valid = (moved >= dag.low[variable]) & (moved <= dag.high[variable])
            states.append(rows.copy())
            states[-1][is_valid, column] = moved[is_valid]
    table = DrawTable(draws.variables, np.concatenate(states)[None])
    values = table.evaluate_rows(Expr(dag, terms.refs[term_indices]))
    # A finite value for an impossible term lets it be subtracted from the total again.
    values = np.nan_to_num(values, nan=-1e6).clip(-1e6, 1e6).reshape(len(states), len(rows), -1)
    columns = np.flatnonzero(sets != NO_SET)
    shape = len(sets), len(is_flagged)
    membership = sparse.csr_array((np.ones(len(columns)), (columns, sets[columns])), shape)
    for moved_values in values[1:]:
        changes = moved_values - values[0]
        set_changes = changes @ membership
        probabilities = np.exp(np.minimum(changes.sum(axis=1, keepdims=True) - set_changes, 0))
        missed = np.mean(probabilities * (set_changes < -_MIN_LOG_WEIGHT), axis=0)
        is_flagged |= missed > _MAX_MISSED_PROBABILITY
    return is_flagged
