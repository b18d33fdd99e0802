"""A local search for a position at which every term of the log density is finite.

Independent variables try new values together, and each accepts a value that lowers the cost of its
terms. The cost of a violated constraint grows with the size and duration of the violation (Morris
1993), which moves a violation along a sequence of nodes until one of them can resolve it.
"""

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.initialization.constraint_solvers import build_slacks
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import require_zero
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext

_MAX_STALLED_ITERATIONS = 150  # without a new minimum of the cost
_MAX_ITERATIONS = 5000
_SATISFIED_WEIGHT = 10  # added to the weight of a term once it is satisfied
_DISTANCES = 3.0 ** np.arange(-2, 10)
_BACKTRACK_FRACTIONS = -(0.5 ** np.arange(1, 7))  # of a move, in case it overshot
# A move to within this fraction of the initial distance from a bound must lower the cost this much.
_NEAR_BOUND_FRACTION, _MIN_GAIN_NEAR_BOUND = 0.01, 0.1


def find_feasible_position(
    terms: Terms, groups: list[Ints], context: ChainContext, rng: np.random.Generator
) -> bool:
    """Change the variables of `groups` in `context`; return whether all `terms` are finite."""
    dag, state = terms.dag, context.state
    is_constraint = dag.code[terms.right] == require_zero.code
    # In count · log 0, the count measures the size of the violation.
    factors = np.where(np.isinf(terms.weight), terms.right, terms.left)
    factors = np.where(is_constraint, dag.get_operands(terms.right * is_constraint), factors)
    inequalities, inequality_slacks = build_slacks(terms)
    is_single = np.bincount(inequalities)[inequalities] == 1
    factors[inequalities[is_single]] = inequality_slacks[is_single]
    slacks = Expr(dag, np.concatenate([factors, terms.right]))
    registers = Registers(Program(concatenate([terms.build_term_values(), slacks])), context)

    def compute_costs() -> Floats:
        values, first, second = np.abs(registers.run(registers.prologue).reshape(3, -1))
        slack = np.fmin(first, second)
        return np.where(np.isfinite(values), 0, 1 + np.log1p(np.fmin(slack, 1e30)))

    min_total_cost, stalled_count, weight = np.inf, 0, np.ones(len(terms))
    was_violated, initial_state = np.zeros(len(terms), bool), state.copy()
    for _ in range(_MAX_ITERATIONS):
        cost = compute_costs()
        min_total_cost, stalled_count = (
            (cost.sum(), 0)
            if cost.sum() < min_total_cost - 1e-3
            else (min_total_cost, stalled_count + 1)
        )
        stalled_count = 0 if (weight[cost > 0] == 1).any() else stalled_count
        weight += np.where(cost > 0, 1, _SATISFIED_WEIGHT * was_violated)
        was_violated = cost > 0
        is_candidate = dag.mark_ancestors(terms.take(cost > 0).refs)
        is_stalled = stalled_count > _MAX_STALLED_ITERATIONS // 5
        if is_stalled:  # a neighbour may block the search, although its terms are finite
            neighbors = np.concatenate(
                [NO_NODES, *(group[is_candidate[group]] for group in groups)]
            )
            is_candidate = dag.mark_ancestors(terms.select_dependent(neighbors).refs)
        candidate_groups = [
            members for group in groups if len(members := group[is_candidate[group]])
        ]
        if not candidate_groups or stalled_count > _MAX_STALLED_ITERATIONS:
            break
        variables = candidate_groups[rng.integers(len(candidate_groups))]
        variables = variables[
            terms.find_independent_set(variables, rng.permutation(len(variables)) + 1)
        ]
        dependency, state_indices = (
            dag.find_unique_dependencies(variables, terms.left, terms.right) + 1,
            dag.get_state_indices(variables),
        )
        low, high, is_integer = (
            dag.low[variables],
            dag.high[variables],
            dag.is_integer[variables] != 0,
        )
        best, min_cost = (
            state[state_indices],
            np.bincount(dependency, weight * cost, len(variables) + 1)[1:],
        )
        origin, initial = best, initial_state[state_indices]
        min_clearance = _NEAR_BOUND_FRACTION * np.minimum(
            np.minimum(initial - low, high - initial), 1
        )
        for distance in (*_DISTANCES, *_BACKTRACK_FRACTIONS):
            if distance > 0:
                trial = state[state_indices] = _propose_values(
                    best, distance, low, high, is_integer, rng
                )
            else:
                trial = best + distance * (best - origin)
                trial = state[state_indices] = np.where(is_integer, np.rint(trial), trial)
            trial_cost = np.bincount(dependency, weight * compute_costs(), len(variables) + 1)[1:]
            # Short moves across a plateau let two variables satisfy a constraint together.
            is_accepted = (trial_cost < min_cost) | (
                (trial_cost == min_cost) & ((min_cost > 0) | is_stalled) & (0 < distance <= 1)
            )
            clearance = np.minimum(trial - low, high - trial)
            is_accepted &= (
                is_integer
                | (clearance >= min_clearance)
                | ((clearance > 0) & (trial_cost < (1 - _MIN_GAIN_NEAR_BOUND) * min_cost))
            )
            best = np.where(is_accepted, trial, best)
            min_cost = np.where(is_accepted, trial_cost, min_cost)
            if not min_cost.any() and (distance >= 1 or not is_stalled):
                break
        # A count keeps the shortest move that is as good, which bisection finds.
        while (is_open := is_integer & (np.abs(best - origin) > 1 + np.abs(best) * 1e-12)).any():
            trial = state[state_indices] = np.where(is_open, (origin + best) // 2, best)
            trial_cost = np.bincount(dependency, weight * compute_costs(), len(variables) + 1)[1:]
            is_accepted = trial_cost <= min_cost
            best, origin = np.where(is_accepted, trial, best), np.where(is_accepted, origin, trial)
        state[state_indices] = best
    return not compute_costs().any()


def _propose_values(
    x: Floats,
    distance: float,
    low: Floats,
    high: Floats,
    is_integer: np.ndarray,
    rng: np.random.Generator,
) -> Floats:
    trial = x + distance * rng.standard_normal(len(x))
    shrink = rng.random(len(x)) ** max(1.0, np.log(distance))
    bounded = np.where(
        trial <= low,
        low + (x - low) * shrink,
        np.where(trial >= high, high - (high - x) * shrink, trial),
    )
    return np.where(is_integer, np.clip(np.rint(trial), low, high), bounded)
