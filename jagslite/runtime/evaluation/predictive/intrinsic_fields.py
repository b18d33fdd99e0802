"""Split the prior of an intrinsic field into terms of few elements, so each can be integrated out.

The field s sums to 0, so one element cannot move alone. But if the model has an intercept a, and
the likelihood is the same at (a − c, s + c), the constraint only chooses one of many equivalent
states, and is dropped. That is exact for a flat prior of a. For another prior, it neglects the
change of that prior when a moves by 1/n of the change of one of the n elements.

A long multivariate normal node has no constraint, and is split in the same way.
"""

from dataclasses import replace

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.functions import require_zero
from jagslite.ir.refs import ONE
from jagslite.jit.pointers import Ints
from jagslite.library import Distribution, registry
from jagslite.runtime.evaluation.draw_evaluation import find_inputs
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable

_MAX_INTERCEPT_CANDIDATES = 50
# A shorter vector is integrated out whole. For a longer one, n integrals cost too much at n² each.
_DENSE_LENGTHS = range(17, 65)


def split_field(
    factor: Factor, latent: list[Factor], likelihood: Expr
) -> tuple[Factor, Ints] | None:
    """Return the elements of `factor` with flat priors, and the terms of its density, or None."""
    spec, dag = factor.distribution.spec, factor.x.dag
    is_dense = spec.name in ("dmnorm", "dmnorm.vcov") and factor.x.refs.size in _DENSE_LENGTHS
    is_intrinsic = spec.latent_conditions and spec.geometry == "free"
    is_one_vector = factor.x.shape == (1, factor.x.refs.size) and factor.x.is_symbolic.all()
    if not (is_one_vector and (is_dense or is_intrinsic)) or factor.censoring_bounds:
        return None
    weights, leaves = _expand_sum(factor.distribution.log_density(factor.x), factor.x.refs.ravel())
    is_constraint = require_zero.matches(leaves)
    sums = dag.get_operands(leaves.refs[is_constraint])
    # A constraint on one element holds an area without neighbours at 0.
    is_isolated = np.isin(factor.x.refs[0], sums)
    elements = factor.x[0, ~is_isolated]
    if not is_dense and not (
        len(sums) == is_isolated.sum() + 1 and _has_intercept(elements.refs, latent, likelihood)
    ):
        return None
    flat_spec = registry.find_distribution("dflat")
    assert flat_spec
    flat = Distribution(flat_spec, [], dag=dag)
    part = replace(factor, elements=factor.elements[0, ~is_isolated], x=elements, distribution=flat)
    return part, (weights[~is_constraint] * leaves[~is_constraint]).refs


def _expand_sum(total: Expr, variables: Ints) -> tuple[Expr, Expr]:
    """Return w and f with `total` = Σ w·f, in which no f is a sum that reads `variables`."""
    weights, nodes, finished = np.array([ONE]), total.refs.ravel(), []
    dag, is_active = total.dag, total.dag.mark_descendants(variables)
    while len(nodes):
        is_sum = (dag.get_codes(nodes) == op.SUM) & gather_mask(is_active, nodes)
        finished.append(np.array([weights[~is_sum], nodes[~is_sum]]))
        counts = dag.count_operands(nodes[is_sum]) // 2
        positions = 2 * (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
        a, b = (dag.get_operands(np.repeat(nodes[is_sum], counts), positions + k) for k in (0, 1))
        is_left_active = gather_mask(is_active, a)
        nodes, scales = np.where(is_left_active, a, b), np.where(is_left_active, b, a)
        if len(nodes):
            weights = (Expr(dag, np.repeat(weights[is_sum], counts)) * Expr(dag, scales)).refs
    weights, nodes = np.concatenate(finished, axis=1)
    return Expr(dag, weights), Expr(dag, nodes)


def _has_intercept(elements: Ints, latent: list[Factor], likelihood: Expr) -> bool:
    """Return whether a shift of one variable cancels that of `elements`, at an arbitrary point."""
    dag, variables = likelihood.dag, find_inputs(likelihood)
    priors = [p.refs.ravel() for factor in latent for p in factor.get_parents()]
    if not np.isin(elements, variables).any():
        return False
    if dag.mark_ancestors(np.concatenate([elements[:0], *priors]))[elements].any():
        return False
    low, high = dag.low[variables], dag.high[variables]
    point = np.random.default_rng(0).uniform(0.01, 0.02, len(variables))
    point = np.where(dag.is_integer[variables], 1.0, point).clip(low, high)
    is_element = np.isin(variables, elements)
    sizes = np.zeros(len(dag), np.int64)
    for factor in latent:
        sizes[factor.x.refs[factor.x.is_symbolic]] = factor.array.refs.size
    candidates = np.argsort(sizes[variables], kind="stable")[:_MAX_INTERCEPT_CANDIDATES]
    rows = np.tile(point + 0.005 * is_element, (len(candidates), 1))
    rows[np.arange(len(candidates)), candidates] -= 0.005
    values = DrawTable(variables, np.vstack([point, rows])[None]).evaluate_rows(likelihood)
    is_unchanged = np.isclose(values[1:], values[0], rtol=1e-10, atol=1e-10).all(axis=1)
    return bool(np.isfinite(values[0]).all() and is_unchanged.any())
