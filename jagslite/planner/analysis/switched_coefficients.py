"""Recognition of binary indicators that remove normal coefficients or change their priors.

The result only shapes proposals, which the exact density accepts or rejects.
"""

from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import (
    MULTIPLE_DEPENDENCIES,
    NO_DEPENDENCY,
    NO_NODES,
    ExpressionGraph,
)
from jagslite.ir.refs import ZERO, are_nodes, encode_constants
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.planner.analysis.spike_slab import get_parameter
from jagslite.planner.analysis.submodels import collect_parent_refs
from jagslite.planner.config import PlannerConfig
from jagslite.planner.state import PlannerState


class SwitchedCoefficients(NamedTuple):
    """A case is 0 or 1: an indicator's value above its lower bound."""

    indicators: Ints
    inclusive_values: Floats  # at which each indicator includes its coefficients
    coefficients: Ints
    owners: Ints  # the index of each coefficient's indicator, or NO_DEPENDENCY
    is_included: Mask  # (coefficient, case)
    priors: Ints  # (mean or precision, coefficient, case), as refs; 0 for a flat prior


def find_switched_coefficients(
    state: PlannerState, config: PlannerConfig
) -> SwitchedCoefficients | None:
    dag, limits, latent = state.dag, config.indicators, state.latent
    normal = [factor for factor in latent.factors if _is_unrestricted_normal(factor)]
    max_count = min(sum(map(len, normal)), limits.max_switched_coefficient_count)
    discrete = [f for f in latent.factors if f.distribution.spec.discrete and len(f) <= max_count]
    if min(max_count, sum(map(len, discrete))) < limits.min_switched_indicator_count:
        return None
    variables = state.select_scalars()
    binary = np.intersect1d(np.concatenate([f.x.refs.ravel() for f in discrete]), variables)
    binary = binary[dag.high[binary] - dag.low[binary] == 1]
    # A parent of another latent node is a hyperparameter.
    parents = [parent.refs.ravel() for factor in normal for parent in factor.get_parents()]
    is_parent = dag.mark_ancestors(np.concatenate([NO_NODES, *parents]))
    coefficients = np.intersect1d(np.concatenate([f.x.refs for f in normal]), variables)
    is_unbounded = np.isinf(dag.low[coefficients]) & np.isinf(dag.high[coefficients])
    uniform = [f.x.refs for f in normal if f.distribution.spec.name == "dunif"]
    is_uniform = dag.build_mask(np.concatenate([NO_NODES, *uniform]))
    dispersions = [p.refs.ravel() for f in state.joint.observed for p in f.get_parents()[1:]]
    is_dispersion = dag.mark_ancestors(np.concatenate([NO_NODES, *dispersions]))
    is_location = is_unbounded | is_uniform[coefficients] & ~is_dispersion[coefficients]
    coefficients = coefficients[is_location & ~is_parent[coefficients]]
    if min(len(binary), len(coefficients)) < limits.min_switched_indicator_count:
        return None
    others = [f for f in latent.factors if f not in normal]
    readers = collect_parent_refs(others + state.joint.observed + state.joint.censored)
    *parameters, degrees = (get_parameter(normal, coefficients, k).refs for k in range(3))
    priors = np.where(is_uniform[coefficients], ZERO, parameters)

    indicators, inclusive_cases = NO_NODES, NO_NODES
    owners = np.full(len(coefficients), NO_DEPENDENCY)
    is_included = np.ones((len(coefficients), 2), bool)
    for array in latent.split_by_relation(binary):
        array_owners, excluding_case = dag.find_unique_dependencies(array, *priors), 0
        if len(array) == 1 or _have_common_reader(dag, array, np.arange(len(array)), readers):
            excluding_case, removers = _find_removers(dag, array, coefficients, readers)
            is_included[removers >= 0, excluding_case] = False
            array_owners = np.where(removers >= 0, removers, array_owners)
        # An indicator of the prior mean alone allocates a random effect to a cluster.
        is_switched = ~is_included.all(axis=1) | gather_mask(dag.mark_descendants(array), priors[1])
        if (is_switched & (array_owners >= 0)).any():
            owners = np.where(array_owners >= 0, array_owners + len(indicators), owners)
            indicators = np.concatenate([indicators, array])
            inclusive_cases = np.append(inclusive_cases, np.full(len(array), 1 - excluding_case))
    if len(indicators) < limits.min_switched_indicator_count:
        return None

    dependencies = dag.find_unique_dependencies(indicators, *priors)
    is_taken = (dependencies == NO_DEPENDENCY) | (dependencies == owners) & (owners >= 0)
    is_taken &= ~gather_mask(dag.mark_descendants(indicators), degrees)
    is_taken &= (priors[1] != ZERO) | (owners < 0)  # a flat prior cannot be switched
    for array in latent.split_by_relation(coefficients[owners < 0]):
        if len(array) > config.max_small_block_size:  # random effects, which NUTS can non-centre
            is_taken &= ~(np.isin(coefficients, array) & are_nodes(priors[1]))
    coefficients, owners, priors = coefficients[is_taken], owners[is_taken], priors[:, is_taken]
    low, is_owned = dag.low[indicators], owners >= 0
    cases = [dag.substitute(priors, indicators, encode_constants(low + case)) for case in range(2)]
    priors = np.stack(cases, axis=2)
    if not is_owned.any() or len(coefficients) > limits.max_switched_coefficient_count:
        return None
    precisions, is_included = Expr(dag, priors[1, is_owned]), is_included[is_taken]
    if (precisions.values <= 0).any():
        return None
    if precisions.is_symbolic.any() and is_included.all():
        # Separate effects are a mixture of random effects, which NUTS can non-centre.
        is_regression = _have_common_reader(dag, coefficients[is_owned], owners[is_owned], readers)
        if not is_regression or _has_small_variance_ratio(
            precisions, limits.max_summed_variance_ratio
        ):
            return None
    return SwitchedCoefficients(
        indicators, low + inclusive_cases, coefficients, owners, is_included, priors
    )


def _is_unrestricted_normal(factor: Factor) -> bool:
    """Return whether `factor` is normal, a scale mixture of normals or flat."""
    distribution = factor.distribution
    if len(factor.get_parents()) > len(distribution.parameters):
        return False
    if distribution.spec.name == "dunif":  # around 0, as for an intercept
        lower, upper = distribution.parameters
        return bool((lower.values < 0).all() and (upper.values > 0).all())
    return distribution.spec.name in ("dnorm", "dt", "ddexp", "dflat")


def _has_small_variance_ratio(precisions: Expr, max_ratio: float) -> bool:
    """Return whether `precisions` (coefficient, case) differ by a bounded factor, at two points."""
    dag = precisions.dag
    variables = dag.variables[dag.mark_ancestors(precisions.refs.ravel())[dag.variables]]
    for exponent in (-1.0, 1.0):
        point = np.arange(2.0, len(variables) + 2) ** exponent
        refs = dag.substitute(precisions.refs, variables, encode_constants(point))
        values = Expr(dag, refs).values
        if not (values.max(axis=1) <= max_ratio * values.min(axis=1)).all():
            return False
    return True


def _have_common_reader(dag: ExpressionGraph, nodes: Ints, labels: Ints, readers: Ints) -> bool:
    """Return whether one of `readers` depends on `nodes` that have different `labels`."""
    dependencies = dag.find_unique_dependencies(nodes, readers, labels=labels)
    return bool((dependencies == MULTIPLE_DEPENDENCIES).any())


def _find_removers(
    dag: ExpressionGraph, indicators: Ints, coefficients: Ints, readers: Ints
) -> tuple[int, Ints]:
    """Return the case that removes coefficients from `readers`, and the indicator of each.

    Each bit of an indicator's index is found by excluding the half of them that have that bit.
    """

    def find_unread(cases: Ints | int) -> Mask:
        values = encode_constants(dag.low[indicators] + cases)
        return ~dag.mark_ancestors(dag.substitute(readers, indicators, values))[coefficients]

    unread = [find_unread(case) for case in range(2)]
    case = int(unread[1].sum() > unread[0].sum())
    is_removable, removers = unread[case] & ~unread[1 - case], np.zeros(len(coefficients), np.int64)
    for bit in range((len(indicators) - 1).bit_length() if is_removable.any() else 0):
        bits = np.arange(len(indicators)) >> bit & 1
        has_bit = find_unread(1 - bits ^ case)
        is_removable &= has_bit != find_unread(bits ^ case)
        removers += has_bit.astype(np.int64) << bit
    return case, np.where(is_removable & (removers < len(indicators)), removers, NO_DEPENDENCY)
