"""The variables of a `~` relation, with their bounds."""

from dataclasses import replace

import numpy as np

from jagslite import library
from jagslite.errors import DataError
from jagslite.graph.arrays import (
    Array,
    Factor,
    Relation,
)
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import where
from jagslite.ir.refs import ABSENT, NOT_A_NUMBER, ONE, ZERO
from jagslite.ir.small_arrays import broadcast_array
from jagslite.jit.pointers import Ints

Substitutions = list[tuple[Ints, Ints]]  # placeholder variables, and the refs that replace them


def create_variables(
    dag: ExpressionGraph, array: Array, relation: Relation, elements: Ints
) -> None:
    """Create variables for the unknown `elements`, and mark deterministic ones as `ABSENT`."""
    flat_refs, distribution = array.refs.reshape(-1), relation.distribution_spec
    assert array.relation is not None
    if distribution is None or distribution.observable:
        flat_refs[elements[flat_refs[elements] == NOT_A_NUMBER]] = ABSENT
        return
    is_unknown = (flat_refs[elements] == NOT_A_NUMBER) & (
        array.relation[elements] == relation.index
    )
    by_node = is_unknown.reshape(len(is_unknown), -1)
    if distribution.geometry != "free" and (by_node != by_node[:, :1]).any():
        cause = f"a `{distribution.name}` node must be wholly observed or wholly missing"
        raise DataError(cause, relation.position)
    is_square = elements.ndim == 3 and elements.shape[1] == elements.shape[2]
    if distribution.name == "dloglik":
        flat_refs[elements[is_unknown]] = ZERO
    elif distribution.geometry == "positive_definite" and is_square:
        lower = is_unknown & np.tri(elements.shape[1], dtype=bool)
        flat_refs[elements[lower]] = dag.add_variables(int(lower.sum()))
        flat_refs[elements.swapaxes(1, 2)[lower]] = flat_refs[elements[lower]]
    elif distribution.geometry in ("correlation", "correlation_factor") and is_square:
        _create_correlations(dag, flat_refs, elements[by_node[:, 0]], distribution.geometry)
    else:
        attributes = distribution.low, distribution.high, distribution.discrete
        if len(unknown := elements[is_unknown]):
            flat_refs[unknown] = dag.add_variables(len(unknown), *attributes)


def _create_correlations(
    dag: ExpressionGraph, flat_refs: Ints, elements: Ints, geometry: str
) -> None:
    """Create correlation matrices or their upper Cholesky factors, with their constant elements."""
    (i, j), k = np.triu_indices(elements.shape[1], 1), np.arange(elements.shape[1])
    upper, diagonal = elements[:, i, j], elements[:, k[1:], k[1:]]
    flat_refs[elements] = np.where(np.eye(len(k), dtype=bool), ONE, ZERO)
    flat_refs[upper.ravel()] = dag.add_variables(upper.size, -1.0, 1.0)
    if geometry == "correlation":
        flat_refs[elements[:, j, i]] = flat_refs[upper]
    else:
        flat_refs[diagonal.ravel()] = dag.add_variables(diagonal.size, 0.0, 1.0)


def narrow_to_support(factor: Factor, substitutions: Substitutions) -> None:
    """Narrow the bounds of the variables of `factor` to the support of its distribution."""
    distribution, spec = factor.distribution, factor.distribution.spec
    has_declared_support = spec is factor.relation.distribution_spec and not (
        spec.lower_bound or spec.upper_bound or distribution.lower or distribution.upper
    )
    if spec.geometry == "simplex":
        _mark_simplexes(factor, substitutions)
    elif spec.geometry == "free" and not has_declared_support:  # see `create_variables`
        dag, is_unknown = factor.x.dag, factor.x.is_symbolic
        lower, upper = distribution.build_support_bounds()
        low = broadcast_array(dag.get_bounds(lower.refs)[0], is_unknown.shape)[is_unknown]
        high = broadcast_array(dag.get_bounds(upper.refs)[1], is_unknown.shape)[is_unknown]
        dag.narrow_bounds(factor.x.refs[is_unknown], low, high)


def _mark_simplexes(factor: Factor, substitutions: Substitutions) -> None:
    """Fix components of concentration 0 at 0, and record that the others sum to 1."""
    dag, components = factor.x.dag, factor.x.reshape(len(factor), -1)
    rows, concentrations = components.is_symbolic[:, 0], factor.distribution.parameters[0].refs
    old_refs = components.refs[rows]
    is_present = np.broadcast_to(
        concentrations.reshape(len(concentrations), -1) != ZERO, components.shape
    )[rows]
    counts = is_present.sum(axis=1)
    is_present, new_refs = is_present & (counts > 1)[:, None], np.where(is_present, ONE, ZERO)
    if is_present.all():
        new_refs = old_refs
    else:
        new_refs[is_present] = dag.add_variables(int(is_present.sum()), 0.0, 1.0)
        substitutions.append((old_refs.ravel(), new_refs.ravel()))
    first_components = new_refs[np.arange(len(new_refs)), is_present.argmax(axis=1)]
    dag.width[first_components[counts > 1]] = -counts[counts > 1]


def convert_pick_to_bernoulli(factor: Factor, substitutions: Substitutions) -> Factor:
    """Return an unknown `dpick(p, u, v)` as a Bernoulli variable that selects u or v."""
    dag, (p, u, v) = factor.x.dag, factor.distribution.parameters
    is_first = Expr(dag, dag.add_variables(len(factor), 0.0, 1.0, is_integer=True))
    substitutions.append((factor.x.refs, where(is_first, u, v).refs))
    bernoulli = library.find_distribution("dbern")
    assert bernoulli
    return replace(factor, x=is_first, distribution=library.Distribution(bernoulli, [p]))
