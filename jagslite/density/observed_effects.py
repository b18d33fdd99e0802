"""Random effects that are each observed about once, with normal noise of unknown precision.

The data then hardly separate that noise from the effects, as in a state-space model. Where the
noise is small it holds each effect near its observation, which makes a funnel. An observation adds
−ωr²/2 to the density, with a residual r. If r is 0 at x = v, where its derivative in x is s, then
    h = ωs²,    g = hv
approximate that likelihood in the notation of `noncentering`. They are expressions, so the
coordinate of x follows ω. For a sequence it is the disturbance of the optimal proposal of a
particle filter (Doucet, Godsill and Andrieu 2000).

Variables get distinct ranks, and a residual belongs to the highest of those that it reads. Its g
and h then read only lower ones, so the Jacobian of the change of variables is triangular.
"""

from typing import NamedTuple

import numpy as np

from jagslite.density.latent_nodes import LatentNodes
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, gather_mask, sum_by_row
from jagslite.ir.expr import Expr, reciprocal
from jagslite.ir.functions import exp, log_primitive, maximum, square
from jagslite.ir.refs import ONE, find_unique, gather_node_values
from jagslite.ir.small_arrays import find_nonzero, has_any
from jagslite.jit.pointers import Floats, Ints, Mask

# With more observations of each variable, the replicates determine ω and there is no funnel.
_MIN_VARIABLES_PER_OBSERVATION = 0.8
_MAX_SERIES_COUNT = 3  # of observations of one variable that each have their own ω
_MIN_OBSERVATION_COUNT = 8  # with fewer, the funnel is mild
_MAX_DEPTH = 8  # of the operations between a residual and its variable
_MIN_EXPONENTIAL = 1e-300


class Observations(NamedTuple):
    term_indices: Ints  # of the terms that g and h approximate
    variables: Ints  # the effects, followed by any other observed variables, such as first states
    g: Expr
    h: Expr


def find_observations(
    latent: LatentNodes, terms: Terms, candidates: Ints, effects: Ints, priors: Ints
) -> Observations | None:
    """Return g and h of `effects`, whose x, μ and τ are the rows of `priors`.

    Any of `candidates` may be observed too. Returns None unless one of them changes ω but no τ.
    """
    dag = terms.dag
    if len(candidates) < _MIN_OBSERVATION_COUNT:
        return None
    is_prior_scale = dag.mark_ancestors(priors[:, 2].copy())
    is_noise = dag.mark_descendants(candidates[~is_prior_scale[candidates]])
    terms = terms.order_factors(square.code)
    precisions, squares = terms.left, terms.right
    indices = find_nonzero(
        (dag.get_codes(squares) == square.code)
        & (terms.weight < 0)
        & (dag.get_bounds(precisions)[0] >= 0)  # a negative h could leave τ + h without a root
        & gather_mask(is_noise, precisions)
        & gather_mask(dag.mark_descendants(candidates), squares)
    )
    if not _MIN_OBSERVATION_COUNT <= len(indices) <= _MAX_SERIES_COUNT * len(candidates):
        return None
    precisions, residuals = precisions[indices], dag.get_operands(squares[indices])
    is_scale = dag.mark_ancestors(precisions) | is_prior_scale
    ranked = _sort_by_rank(latent, candidates, dag.build_mask(effects), is_scale)
    ranks = dag.propagate_max_label(ranked, np.arange(1, len(ranked) + 1))
    x = np.arange(len(dag))  # the node on whose scale each variable is standardised
    x[effects] = priors[:, 0]
    variables = ranked[ranks[residuals] - 1]
    is_used = (ranks[precisions] < ranks[residuals]) & ~is_scale[variables]
    is_used &= dag.is_integer[variables] == 0
    if not _are_unreplicated(variables, precisions, is_used):
        return None
    v, s, is_solved = _solve_residuals(Expr(dag, residuals), variables, x[variables], ranks)
    h = Expr(dag, precisions) * square(s) * (-2.0 * terms.weight[indices])
    g = h * v
    is_used &= is_solved
    # Unless the priors follow the ranks, a g that reads another effect could depend on its own.
    if has_any(gather_node_values(ranks, priors[:, 1:].copy(), 0) >= ranks[effects, None]):
        reads = np.array([g.refs, h.refs])
        is_used &= ~gather_mask(dag.mark_descendants(effects), reads).any(axis=0)
    if not _are_unreplicated(variables, precisions, is_used):
        return None
    others = dag.exclude_nodes(find_unique(variables[is_used]), effects)
    rows = np.zeros(len(x), np.int64)
    rows[np.concatenate([effects, others])] = np.arange(count := len(effects) + len(others))
    rows, ones = rows[variables[is_used]], np.full(np.count_nonzero(is_used), ONE)
    g, h = (sum_by_row(dag, rows, ones, each.refs[is_used], count) for each in (g, h))
    return Observations(indices[is_used], np.concatenate([effects, others]), g, h)


def _are_unreplicated(variables: Ints, precisions: Ints, is_used: Mask) -> bool:
    """Return whether nearly all observations are used, and differ in variable or precision."""
    pair_count = len(find_unique((variables * (precisions.max() + 1) + precisions)[is_used]))
    series_count = pair_count / max(len(find_unique(variables[is_used])), 1)
    min_count = _MIN_VARIABLES_PER_OBSERVATION * len(variables)
    return pair_count >= min_count and series_count <= _MAX_SERIES_COUNT


def _sort_by_rank(latent: LatentNodes, variables: Ints, is_effect: Mask, is_scale: Mask) -> Ints:
    """Return scales, then other variables, then effects. In each, larger relations come later."""
    sizes = np.zeros(len(is_effect), np.int64)
    for array in latent.split_by_relation(variables):
        sizes[array] = len(array)
    keys = variables, sizes[variables], ~is_scale[variables], is_effect[variables]
    return variables[np.lexsort(keys)]


def _solve_residuals(
    residuals: Expr, variables: Ints, x: Ints, ranks: Ints
) -> tuple[Expr, Expr, Mask]:
    """Return v, s, and whether they were found, by inverting one operation after another.

    Throughout, a residual is about s·(node − v). `x` holds each variable or its logarithm.
    Where s passes through 0, v has a pole. It cancels in g only if the residual is linear, so an
    exponential needs an s of fixed sign, and a logarithm needs a constant s.
    """
    dag, nodes = residuals.dag, residuals.refs.copy()
    zeros: Floats = np.zeros(len(nodes))
    v, s = residuals.wrap_operand(zeros), residuals.wrap_operand(zeros + 1)
    for _ in range(_MAX_DEPTH):
        codes = np.where(nodes == x, -1, dag.code[nodes])
        is_variable = (nodes == variables) & (nodes != x)  # which is then exp(x)
        low, high = dag.get_bounds(s.refs)
        has_fixed_sign, is_constant = (low >= 0) | (high <= 0), low == high
        if len(rows := find_nonzero(((codes == exp.code) | is_variable) & has_fixed_sign)):
            s.refs[rows] = (s[rows] * maximum(v[rows], 0.0)).refs
            v.refs[rows] = log_primitive(maximum(v[rows], _MIN_EXPONENTIAL)).refs
            nodes[rows] = np.where(is_variable[rows], x[rows], dag.get_operands(nodes[rows]))
        if len(rows := find_nonzero((codes == log_primitive.code) & is_constant)):
            s.refs[rows] = (s[rows] * exp(-v[rows])).refs
            v.refs[rows], nodes[rows] = exp(v[rows]).refs, dag.get_operands(nodes[rows])
        if len(rows := find_nonzero(codes == op.SUM)):
            is_linear, operands, factors, rest = _split_sums(Expr(dag, nodes[rows]), ranks)
            rows = rows[is_linear]
            s.refs[rows] = (s[rows] * factors).refs
            v.refs[rows], nodes[rows] = ((v[rows] - rest) * reciprocal(factors)).refs, operands
    return v, s, nodes == x


def _split_sums(sums: Expr, ranks: Ints) -> tuple[Mask, Ints, Expr, Expr]:
    """Return which `sums` have one operand of their rank, and those as operand·factor + rest."""
    dag, count = sums.dag, len(sums.refs)
    pairs = dag.list_operands(sums.refs)[1].reshape(-1, 2)
    rows = np.repeat(np.arange(count), dag.count_operands(sums.refs) // 2)
    has_rank = gather_node_values(ranks, pairs, 0) == ranks[sums.refs][rows, None]
    is_linear = np.bincount(rows, has_rank.sum(axis=1), count) == 1
    is_rest = ~has_rank.any(axis=1)
    rest = sum_by_row(dag, rows[is_rest], pairs[is_rest, 0], pairs[is_rest, 1], count)
    is_product = ~is_rest & is_linear[rows]
    pairs, has_rank = pairs[is_product], has_rank[is_product]
    return is_linear, pairs[has_rank], Expr(dag, pairs[~has_rank]), rest[is_linear]
