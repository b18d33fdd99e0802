"""Summing out Poisson counts N that are observed through binomial counts (Royle 2004).

`density.poisson_series` has the series, in which θ = λ·∏ⱼ(1 − pⱼ) for N ~ Poisson(λ). It leaves out
a factor exp(θ), which is combined here with the prior's exp(−λ), as both overflow for a large λ.
"""

import math

import numpy as np

from jagslite import library
from jagslite.density import poisson_series
from jagslite.ir.algebra import Terms, collect_linear_form
from jagslite.ir.expr import Expr, primitive, unpack_vector
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES
from jagslite.ir.functions import log, split_affine
from jagslite.ir.refs import ONE, encode_constants
from jagslite.jit.pointers import Ints
from jagslite.planner.analysis.cancellation import cancel_like_operands, cancel_like_terms
from jagslite.planner.analysis.spike_slab import get_parameter
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, SamplerAssignment, SamplerKind


@primitive(partials=lambda y, x: [y + 1.0])
def _expm1(x: float) -> float:
    return math.expm1(x)


@define_rule(
    "summed out (Poisson count)",
    Phase.MARGINALIZE,
    "a `dpois` node that is used only as the size of observed binomial counts",
)
def sum_out_poisson_counts(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, variables = state.dag, state.select_scalars(is_integer=True)
    unbounded = variables[np.isinf(dag.high[variables]) & (dag.low[variables] >= 0)]
    for array in state.latent.split_by_relation(unbounded) if len(unbounded) else ():
        factors = list(state.latent.select_factors(array))
        if factors[0].distribution.spec.name != "dpois":
            continue
        if (match := _match_series(state.terms, array, config)) is None:
            continue
        log_theta, counts = match
        minimum = Expr(dag, encode_constants(dag.low[array]))
        operands = log_theta, minimum, counts.pack_vector()
        series = poisson_series.sum_series.call_packed(*operands, width=poisson_series.RESULT_SIZE)
        terms = state.terms.substitute(array, minimum.refs)
        terms += Terms.from_expressions(dag, [unpack_vector(series, 1)])
        draws = poisson_series.draw_count(dag.allocate_stream_ids(len(array)), series, *operands)
        reason = "they are Poisson counts observed through binomial ones"
        state = state.eliminate_variables(
            SamplerAssignment(SamplerKind.SUMMED_OUT, array, reason),
            _add_theta(terms, log_theta, get_parameter(factors, array, 0)),
            [(array, draws.refs)],
        )
    return state


def _add_theta(terms: Terms, log_theta: Expr, rate: Expr) -> Terms:
    """Add θ as λ + λ·(θ/λ − 1), so that λ cancels symbolically against the prior's term −λ."""
    excess = rate * _expm1(cancel_like_operands(log_theta - log(rate)))
    return cancel_like_terms(terms + Terms.from_expressions(terms.dag, [rate, excess]))


def _match_series(terms: Terms, variables: Ints, config: PlannerConfig) -> tuple[Expr, Expr] | None:
    """Return log θ and the counts y, padded with zeros, if the terms in each N are
    N·log θ − log N! + Σⱼ (log N! − log (N − yⱼ)!).
    """
    dag, size = terms.dag, len(variables)
    terms, rows = terms.group_by_dependency(variables)
    if (rows == MULTIPLE_DEPENDENCIES).any():
        return None
    order = np.argsort(rows, kind="stable")
    roots = terms.take(order).assign_rows(rows[order])
    form = collect_linear_form(dag, roots, size, dag.mark_descendants(variables))
    if form is None or (form.first != ONE).any():
        return None
    is_linear = form.second == variables[form.row]
    factorials = form.take(~is_linear & (form.second != ONE))
    if (dag.code[factorials.second] != library.logfact.code).any():
        return None
    # Each factorial must be of N − y for a constant y, and have an integer weight.
    coefficient, argument, intercept = split_affine(Expr(dag, dag.get_operands(factorials.second)))
    n, y, weight = variables[factorials.row], -intercept, factorials.weight
    is_valid = (coefficient == 1) & (argument.refs == n) & (factorials.factor == ONE)
    is_valid &= (weight == np.rint(weight)) & (
        (y == 0) | ((y > 0) & (weight < 0) & (y <= dag.low[n]))
    )
    if not is_valid.all() or (np.bincount(factorials.row, weight, size) != -1).any():
        return None

    entries = np.flatnonzero(y)[np.argsort(factorials.row[y != 0], kind="stable")]
    replicates = np.repeat(entries, -weight[entries].astype(int))
    rows = factorials.row[replicates]
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    if columns.max(initial=0) >= config.max_replicate_count:
        return None
    counts = np.zeros((size, columns.max(initial=0) + 1))
    counts[rows, columns] = y[replicates]
    log_theta = form.take(is_linear).sum_coefficients(dag, form.row[is_linear], size)
    return log_theta, log_theta.wrap_operand(counts)
