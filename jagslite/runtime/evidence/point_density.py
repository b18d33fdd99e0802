"""The joint log density of a model as written, at values that the user gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jagslite.density.log_density import LogDensity, build_log_densities
from jagslite.errors import UsageError, format_suggestion
from jagslite.graph.arrays import Array, Factor, describe_shape
from jagslite.graph.joint import Joint, build_censored_log_mass
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Floats, Ints
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.draw_evaluation import evaluate_draws, find_inputs

_SIMPLEX_TOLERANCE = 1e-6


def compute_log_density(compiled: CompiledModel, values: Mapping[str, Any]) -> float | Floats:
    """Return log p(`values`, data), with any leading axes that the arrays of `values` share."""
    joint, dag = compiled.joint, compiled.graph.dag
    unknown = joint.latent + joint.censored + joint.forward
    variables, points = _flatten_values(compiled, unknown, values)
    # The expression graph has no domain check that the bounds of a variable make redundant.
    low, high = dag.get_bounds(variables)
    bounded = np.clip(np.where(dag.are_integer(variables), np.floor(points), points), low, high)
    with np.errstate(all="ignore"):
        terms = _build_density(joint, variables).terms
        total = terms.build_sum() + terms.offset
        _check_complete(unknown, total, joint.latent, variables)
        rows = bounded.reshape(1, int(np.prod(points.shape[:-1])), len(variables))
        result = evaluate_draws(total, variables, rows, [0]).reshape(points.shape[:-1])
    is_valid = (bounded == points).all(axis=-1) & ~np.isnan(result)
    for factor in unknown:
        if factor.distribution.spec.geometry == "simplex":
            for refs in factor.x.refs:
                if (is_member := np.isin(variables, refs)).any():
                    is_valid &= abs(points[..., is_member].sum(axis=-1) - 1) < _SIMPLEX_TOLERANCE
    result = np.where(is_valid, result, -np.inf)
    return float(result) if not result.ndim else result


def _flatten_values(
    compiled: CompiledModel, unknown: list[Factor], values: Mapping[str, Any]
) -> tuple[Ints, Floats]:
    """Return the variables that `values` sets, and their values as (*leading axes, variable)."""
    if not hasattr(values, "keys"):
        raise UsageError(f"`values` must map names to numbers, but is a {type(values).__name__}")
    arrays, dag = compiled.graph.arrays, compiled.graph.dag
    is_unknown = dag.build_mask(
        np.concatenate([NO_NODES, *(f.x.refs[f.x.is_symbolic] for f in unknown)])
    )
    variables, columns = [NO_NODES], []
    for name in values.keys():  # noqa: SIM118, as a pandas row iterates over its values
        if name not in arrays:
            fix = format_suggestion(str(name), arrays)
            raise UsageError(f"`values` has `{name}`, but the model has no such node", fix=fix)
        refs, flat = arrays[name].refs.ravel(), _flatten_array(arrays[name], values[name])
        is_missing = np.isnan(flat).reshape(-1, len(refs)).any(axis=0)
        # `b <- a` has the ref of `a`, but does not set it.
        is_stochastic = np.zeros(len(refs), bool)
        for factor in unknown:
            if factor.array is arrays[name]:
                is_stochastic[factor.elements.ravel()] = True
        is_selected = is_stochastic & gather_mask(is_unknown, refs) & ~is_missing
        variables.append(refs[is_selected])
        columns.append(flat[..., is_selected])
    try:
        shape = np.broadcast_shapes(*(column.shape[:-1] for column in columns))
    except ValueError:
        raise UsageError("the arrays of `values` have different leading axes") from None
    columns = [np.broadcast_to(column, (*shape, column.shape[-1])) for column in columns]
    points = np.concatenate([np.empty((*shape, 0)), *columns], axis=-1)
    unique, indices = np.unique(np.concatenate(variables), return_index=True)
    return unique, points[..., indices]


def _flatten_array(array: Array, value: Any) -> Floats:
    """Return `value` as (*leading axes, element)."""
    try:
        x = np.asarray(value, float)
    except (TypeError, ValueError):
        raise UsageError(f"the value of `{array.name}` is not numeric") from None
    shape = () if array.refs.shape == (1,) else array.refs.shape
    leading_shape = x.shape[: max(x.ndim - len(shape), 0)]
    if (*leading_shape, *shape) != x.shape or not x.size:
        actual, expected = describe_shape(x.shape), describe_shape(shape)
        raise UsageError(
            f"the value of `{array.name}` is {actual}, but `{array.name}` is {expected}"
        )
    return x.reshape(*leading_shape, array.refs.size)


def _build_density(joint: Joint, variables: Ints) -> LogDensity:
    """Return the density with those censored and forward nodes that are among `variables`."""
    is_given = joint.dag.build_mask(variables)
    included, censored = list(joint.latent), []
    for factor in joint.censored + joint.forward:
        has_value = gather_mask(is_given, factor.x.refs).reshape(len(factor), -1).any(axis=1)
        if has_value.any():
            included.append(factor.take(np.flatnonzero(has_value)))
        if factor in joint.censored and not has_value.all():
            censored.append(build_censored_log_mass(factor.take(np.flatnonzero(~has_value))))
    latent, observed = map(build_log_densities, (included, joint.observed))
    constraints = tuple(joint.cut_point_constraints)
    return LogDensity(joint.dag, latent, observed, tuple(censored), constraints)


def _check_complete(
    unknown: list[Factor], total: Expr, latent: list[Factor], variables: Ints
) -> None:
    required = np.concatenate([find_inputs(total), *(f.x.refs[f.x.is_symbolic] for f in latent)])
    missing = np.setdiff1d(required, variables)
    for factor in unknown:
        for element in factor.elements[np.isin(factor.x.refs, missing)]:
            raise UsageError(f"`values` has no value for `{factor.array.format_label(element)}`")
