"""The log-likelihood and the DIC penalty of each observed node, at each posterior draw.

Each call builds a graph of its own, whose variables are numbered as in the fit's graph. It adds no
node to the fit's graph, so calls may run concurrently.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from jagslite.errors import UsageError
from jagslite.graph.arrays import Factor
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint, has_data
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.refs import NOT_A_NUMBER, are_nodes, decode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import Distribution
from jagslite.results.trace import Trace
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.draw_evaluation import (
    Posterior,
    check_result_size,
    evaluate_draws,
    find_inputs,
)
from jagslite.runtime.monitors import MonitorSpec, build_traces, flatten_refs

# The constant data of the zeros and ones tricks, and the range of the first parameter.
_PSEUDO_OBSERVATIONS = {"dpois": (0.0, math.inf), "dbern": (1.0, 1.0), "dbin": (1.0, 1.0)}
# Constant data that the posterior finds less likely than this are not a sample from the model.
_MIN_PLAUSIBLE_LOG_LIKELIHOOD = math.log(1e-3)


def get_observed_values(graph: Graph) -> dict[str, Floats]:
    """Return each variable with an observed `~` node, with NaN where it is unobserved."""
    observed_values: dict[str, Floats] = {}
    for factor in sorted(graph.factors, key=lambda factor: factor.relation.index):
        if not factor.distribution.spec.observable and has_data(factor).any():
            array = factor.array
            values = observed_values.setdefault(array.name, np.full(array.refs.shape, np.nan))
            values.reshape(-1)[factor.elements] = decode_constants(factor.x.refs)
    return observed_values


def compute_log_likelihood(compiled: CompiledModel, posterior: Posterior) -> dict[str, Trace]:
    """Return the pointwise log-likelihood of each observed variable."""
    with np.errstate(all="ignore"):
        joint = _build_private_joint(compiled)
        specs = _group_by_variable(joint.build_pointwise_log_likelihood())
        return build_traces(specs, _evaluate(Expr(joint.dag, flatten_refs(specs)), posterior))


def _build_private_joint(compiled: CompiledModel) -> Joint:
    return Joint(build_graph(compiled.tree, compiled.spec.data, compiled.spec.key))


def _evaluate(x: Expr, posterior: Posterior) -> Floats:
    variables = find_inputs(x)
    return evaluate_draws(x, variables, posterior.read_draws(variables), posterior.keys)


def _build_pairing_index(chain_count: int, draw_count: int) -> tuple[Ints, Ints]:
    """Return an index that pairs each draw with another chain's, cycling through all pairs."""
    draws = np.arange(draw_count)
    offsets = 1 + draws % (chain_count - 1)
    return (np.arange(chain_count)[:, None] + offsets) % chain_count, draws


def compute_penalties(compiled: CompiledModel, posterior: Posterior) -> dict[str, Trace]:
    """Return Plummer's (2002) pD: the divergence between a node's distributions in two chains."""
    if len(posterior.keys) < 2:
        raise UsageError("the DIC penalty compares chains, so it needs at least two")
    with np.errstate(all="ignore"):
        joint = _build_private_joint(compiled)
        terms = joint.build_pointwise_log_likelihood()
        pseudo_observed = find_pseudo_observations(terms, posterior)
        censored = {f.array for f, _ in terms if f.censoring_bounds and f.x.is_symbolic.any()}
        dag, first = joint.dag, joint.dag.variables
        second = dag.add_variables(len(first), dag.low[first], dag.high[first])
        dag.is_integer[second] = dag.is_integer[first]

        def move_to_second_chain(x: Expr) -> Expr:
            return Expr(dag, dag.substitute(x.refs, first, second))

        def build_penalty(factor: Factor, term: Expr) -> Expr:
            if factor.array in censored:
                return _build_half_square(term - move_to_second_chain(term))
            if factor.array.name in pseudo_observed or not factor.distribution.spec.draw:
                return _build_second_difference(term, first, second)
            return _build_divergence(factor, move_to_second_chain)

        specs = _group_by_variable((f, build_penalty(f, term)) for f, term in terms)
        check_result_size(specs, posterior)
        x = Expr(dag, flatten_refs(specs))
        inputs = find_inputs(x)
        is_input = np.isin(first, inputs) | np.isin(second, inputs)
        draws = posterior.read_draws(first[is_input])
        paired = np.concatenate([draws, draws[_build_pairing_index(*draws.shape[:2])]], axis=2)
        variables = np.append(first[is_input], second[is_input])
        traces = build_traces(specs, evaluate_draws(x, variables, paired, posterior.keys))
    for name, trace in traces.items():
        if not np.isfinite(trace.columns[:, :, are_nodes(specs[name].refs).ravel()]).all():
            raise UsageError(
                f"DIC is not defined, as the values that `{name}` can take differ between draws",
                fix="Use `waic()` or `loo()`.",
            )
    return traces


def find_pseudo_observations(terms: list[tuple[Factor, Expr]], posterior: Posterior) -> set[str]:
    """Return the variables whose constant data only add a term to the likelihood.

    They are all Poisson zeros or all Bernoulli ones. Either their parameter is not confined to its
    valid range, or the fitted model would almost never produce these data.
    """
    names = set()
    for name in {
        f.array.name for f, _ in terms if f.distribution.spec.name in _PSEUDO_OBSERVATIONS
    }:
        selected = [(factor, term) for factor, term in terms if factor.array.name == name]
        is_constant, is_confined = True, True
        for factor, _ in selected:
            distribution = factor.distribution
            value, limit = _PSEUDO_OBSERVATIONS.get(distribution.spec.name, (math.nan, math.nan))
            data = [factor.x, *distribution.parameters[1:]]
            is_constant &= all((part.values == value).all() for part in data)
            if is_constant:
                low, high = distribution.dag.get_bounds(distribution.parameters[0].refs)
                is_confined &= bool(((low >= 0) & (high <= limit)).all())
        if is_constant and is_confined:
            total = concatenate([term for _, term in selected]).sum().reshape(1)
            if _evaluate(total, posterior).mean() > _MIN_PLAUSIBLE_LOG_LIKELIHOOD:
                continue
        if is_constant:
            names.add(name)
    return names


def _build_divergence(factor: Factor, move_to_second_chain: Callable[[Expr], Expr]) -> Expr:
    """Return log(p(y) / q(y)) with y drawn from p, whose expectation is KL(p ‖ q)."""
    p = factor.distribution
    bounds = (bound and move_to_second_chain(bound) for bound in (p.lower, p.upper))
    lower, upper = bounds
    q = Distribution(p.spec, list(map(move_to_second_chain, p.parameters)), lower, upper, p.dag)
    y = p.draw(len(factor))
    return p.log_density(y) - q.log_density(y)


def _build_half_square(log_ratio: Expr) -> Expr:
    """Return ½ log²(p(y) / q(y)), whose expectation is KL(p ‖ q) to second order."""
    return 0.5 * (log_ratio * log_ratio)


def _build_second_difference(term: Expr, first: Ints, second: Ints) -> Expr:
    """Return the divergence of the log-likelihood `term` from its observed information H.

    With l the log-likelihood and Δ = b - a, 4 l((a + b) / 2) - 2 l(a) - 2 l(b) = ½ Δ'HΔ, which is
    the divergence to second order. Discrete variables have no midpoint, and add a half square.
    """
    dag = term.dag
    is_discrete = dag.is_integer[first] != 0
    a, b = first[~is_discrete], second[~is_discrete]

    def substitute(variables: Ints, values: Ints) -> Expr:
        return Expr(dag, dag.substitute(term.refs, variables, values))

    # `substitute` resolves definitions recursively, so the midpoints go in by way of placeholders.
    placeholders = dag.add_variables(len(a), dag.low[a], dag.high[a])
    midpoints = (0.5 * Expr(dag, a) + 0.5 * Expr(dag, b)).refs
    at_midpoint = Expr(
        dag, dag.substitute(substitute(a, placeholders).refs, placeholders, midpoints)
    )
    jump = term - substitute(first[is_discrete], second[is_discrete])
    return 4.0 * at_midpoint - 2.0 * term - 2.0 * substitute(a, b) + _build_half_square(jump)


def _group_by_variable(terms: Iterable[tuple[Factor, Expr]]) -> dict[str, MonitorSpec]:
    """Return each term at its node's index; for a multivariate node, at its first element."""
    arrays: dict[str, Ints] = {}
    for factor, term in sorted(terms, key=lambda pair: pair[0].relation.index):
        refs = arrays.setdefault(factor.array.name, np.full(factor.array.refs.shape, NOT_A_NUMBER))
        refs.reshape(-1)[factor.elements.reshape(len(factor), -1)[:, 0]] = term.refs
    return {name: MonitorSpec.from_array(name, refs) for name, refs in arrays.items()}
