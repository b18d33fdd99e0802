"""Summing out long sequences of discrete states with the forward recursion; see `markov_recursion`.

The elements of an array form sequences if no term depends on more than two of them, and the pairs
that have a common term link them in paths. The terms of one state are its emission, and those of a
pair are their transition, however the model writes them.
"""

import itertools

import numpy as np

from jagslite.ir.algebra import Terms, multiply_refs, sum_by_row
from jagslite.ir.expr import Expr, unpack_vector
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES
from jagslite.ir.functions import simplify_logs
from jagslite.ir.refs import NEGATIVE_INFINITY, encode_constants, gather_node_values
from jagslite.jit.pointers import Ints
from jagslite.library import markov_recursion
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.enumeration import count_values
from jagslite.planner.rules.general_purpose import find_nondifferentiable_variables
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind


@define_rule(
    "summed out (Markov sequence)", Phase.MARGINALIZE, "a long sequence of discrete states"
)
def sum_out_sequences(state: PlannerState, config: PlannerConfig) -> PlannerState:
    limits = config.individual_effects
    factors = [
        factor
        for factor in state.latent.factors
        if factor.distribution.spec.discrete
        and factor.array.refs.size >= limits.min_sequence_length
    ]
    for array in dict.fromkeys(factor.array for factor in factors):
        refs = np.concatenate([f.x.refs.ravel() for f in factors if f.array is array])
        variables = np.intersect1d(refs, state.unassigned_variables)
        value_count = count_values(state.dag, variables).max(initial=0)
        if (
            value_count <= limits.max_state_value_count
            and len(variables) * value_count**3 >= limits.min_reduction_cost
        ):
            result = _sum_out_array(state, variables, config)
            if isinstance(result, Rejection):
                result = state.reject_variables(variables, result.reason)
            state = result
    return state


def _sum_out_array(
    state: PlannerState, variables: Ints, config: PlannerConfig
) -> PlannerState | Rejection:
    dag = state.dag
    no_sequence = Rejection("its array has no long sequence in which only neighbours interact")
    paths = _find_paths(state.terms, variables)
    paths = [path for path in paths if len(path) >= config.individual_effects.min_sequence_length]
    if not paths:
        return no_sequence
    states = np.concatenate(paths)
    is_dependent = state.terms.intersect_mask(dag.mark_descendants(states))
    terms = state.terms.take(is_dependent)
    even, odd = (
        dag.find_unique_dependencies(states[parity::2], terms.left, terms.right)
        for parity in (0, 1)
    )
    is_pair, last_state = (even >= 0) & (odd >= 0), np.maximum(2 * even, 2 * odd + 1)
    ends = np.cumsum([0, *map(len, paths)]).tolist()
    are_neighbors = (np.abs(2 * even - (2 * odd + 1)) == 1) & ~np.isin(last_state, ends)
    if (np.minimum(even, odd) == MULTIPLE_DEPENDENCIES).any() or not are_neighbors[is_pair].all():
        return no_sequence
    others = dag.exclude_nodes(state.unassigned_variables, states)
    others = find_nondifferentiable_variables(state.replace_terms(terms), others)
    if dag.mark_ancestors(terms.refs)[others].sum() > config.max_coupled_variable_count:
        return Rejection("the sum would couple many nodes that can only be updated one at a time")

    first_node = len(dag)
    emissions = _sum_by_state(terms.take(~is_pair), last_state[~is_pair], len(states))
    transitions = _sum_by_state(terms.take(is_pair), last_state[is_pair], len(states))
    value_count = int(count_values(dag, states).max())
    emissions = _substitute_values(emissions, states, value_count)
    for parity in (1, 0):
        transitions = _substitute_values(transitions, states[parity::2], value_count)
    # The axes are now (even state, odd state, t), and become (previous state, state, t).
    transitions.refs[:, :, ::2] = transitions.refs[:, :, ::2].swapaxes(0, 1).copy()
    is_valid = np.arange(value_count)[:, None] < count_values(dag, states)
    emissions = Expr(dag, np.where(is_valid, emissions.refs, NEGATIVE_INFINITY))
    emissions, transitions = (simplify_logs(x, first_node) for x in (emissions, transitions))

    log_sums, draws = zip(
        *(
            _build_recursion(emissions[:, start:end], transitions[:, :, start + 1 : end])
            for start, end in itertools.pairwise(ends)
        ),
        strict=True,
    )
    values = Expr(dag, np.concatenate([draw.refs for draw in draws])) + dag.low[states]
    reason = "they form a Markov sequence, which the forward recursion sums"
    return state.eliminate_variables(
        SamplerAssignment(SamplerKind.SUMMED_OUT, np.sort(states), reason),
        (state.terms.drop(is_dependent) + Terms.from_expressions(dag, list(log_sums))).flatten(),
        [(states, values.refs)],
    )


def _find_paths(terms: Terms, variables: Ints) -> list[Ints]:
    """Return the paths that result from linking the first and last of `variables` in each term.

    Returns none if a variable has more than two neighbours.
    """
    count, ranks = len(variables), np.arange(1, len(variables) + 1)
    last, first = (
        gather_node_values(terms.dag.propagate_max_label(variables, labels), terms.refs, 0)
        .reshape(2, -1)
        .max(axis=0)
        for labels in (ranks, ranks[::-1])
    )
    first, last = count - first, last - 1
    links = np.array(np.divmod(np.unique((first * count + last)[first < last]), count))
    degrees = np.bincount(links.ravel(), minlength=count)
    if degrees.max() != 2:
        return []
    # Subtracting one neighbour from the sum of both gives the other.
    neighbor_sums = np.bincount(links.ravel(), links[::-1].ravel() + 1, count).astype(int).tolist()
    paths, visited_ends = [], set()
    for index in np.flatnonzero(degrees == 1).tolist():
        if index not in visited_ends:
            path = [-1, index]
            while (following := neighbor_sums[path[-1]] - path[-2] - 2) >= 0:
                path.append(following)
            visited_ends.add(path[-1])
            paths.append(variables[path[1:]])
    return paths


def _sum_by_state(terms: Terms, row: Ints, row_count: int) -> Expr:
    """Return the sum of each row. A product is a node, so that rows with equal factors reuse it."""
    products = multiply_refs(terms.dag, terms.left, terms.right)
    return sum_by_row(terms.dag, row, encode_constants(terms.weight), products, row_count)


def _substitute_values(x: Expr, variables: Ints, value_count: int) -> Expr:
    """Return `x` at each value of `variables` from their lower bounds, along a new first axis."""
    dag = x.dag
    low, high = dag.get_bounds(variables)
    values = (encode_constants(np.minimum(low + k, high)) for k in range(value_count))
    return Expr(dag, np.stack([dag.substitute(x.refs, variables, value) for value in values]))


def _build_recursion(emissions: Expr, transitions: Expr) -> tuple[Expr, Expr]:
    """Return the log sum over the states of one sequence, and a zero-based draw of them."""
    dag, (value_count, length) = emissions.dag, emissions.shape
    matrices, indices = np.unique(
        transitions.refs.reshape(-1, length - 1), axis=1, return_inverse=True
    )
    operands = [
        x.reshape(-1).pack_vector()
        for x in (emissions, Expr(dag, matrices), emissions.wrap_operand(indices.astype(float)))
    ]
    width = markov_recursion.count_result_values(length, value_count, matrices.shape[1])
    result = markov_recursion.filter_states.call_packed(*operands, width=width)
    stream_id = dag.allocate_stream_ids(1)[0]
    draw = markov_recursion.draw_states(stream_id, result, *operands, shape=(length,))
    return unpack_vector(result, 1), draw
