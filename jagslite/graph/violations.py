"""Errors that name the node whose violated constraint makes the density 0."""

from collections.abc import Callable, Iterable

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.errors import DataError, Error, ModelError
from jagslite.graph.arrays import Factor, find_references
from jagslite.graph.joint import build_censored_log_mass, build_censoring_constraints, has_data
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats
from jagslite.language import format_expression, tree

ValueFunction = Callable[[Expr], Floats]  # NaN where a value is not known
_MAX_SHOWN_VALUES = 8


def evaluate_constants(x: Expr) -> Floats:
    """Return the values of the elements of `x` that depend on no variable, and NaN elsewhere."""
    if not x.is_symbolic.any():
        return x.values
    is_random = x.dag.mark_descendants(x.dag.variables)[np.where(x.is_symbolic, x.refs, -1)]
    values = np.full(x.shape, np.nan)
    if not is_random.all():
        values[~is_random] = evaluate(x[~is_random])
    return values


def find_parameter_violation(
    factors: Iterable[Factor], evaluate_at: ValueFunction = evaluate_constants
) -> Error | None:
    for factor in factors:
        for description, condition in factor.distribution.build_parameter_constraints():
            failing = np.flatnonzero(evaluate_at(condition) == -np.inf)
            if len(failing):
                node = int(failing[0])
                cause = (
                    f"`{factor.format_label(node)}` has an invalid parameter: "
                    f"{description}{_format_parameters(factor, node, evaluate_at)}"
                )
                return ModelError(
                    cause, factor.relation.position, _suggest_parameter_fix(factor, description)
                )
    return None


def find_first_violation(
    factors: list[Factor], evaluate_at: ValueFunction = evaluate_constants
) -> Error | None:
    """Return the error for an invalid parameter, or else for a value outside its support."""
    if violation := find_parameter_violation(factors, evaluate_at):
        return violation
    for factor in factors:
        constraints = [
            *factor.distribution.build_value_constraints(factor.x),
            *build_censoring_constraints(factor),
        ]
        for description, condition in [
            *constraints,
            ("", factor.distribution.log_density(factor.x)),
        ]:
            results = evaluate_at(condition.broadcast_to((len(factor),)))
            failing = (
                np.isinf(results) if evaluate_at is evaluate_constants else ~np.isfinite(results)
            )
            if failing.any():
                return _build_impossible_value_error(
                    factor,
                    int(np.argmax(failing)),
                    description or _describe_density(factor, results[failing][0]),
                    evaluate_at,
                )
    return None


def _suggest_parameter_fix(factor: Factor, description: str) -> str:
    name = factor.distribution.spec.name
    if name == "dbin" and "must not exceed 1" in description:
        return "The probability comes first: `dbin(p, n)`."
    if name == "dnorm":
        return "The precision is 1 / variance. For a flat prior, use `dflat()`."
    return ""


def _describe_density(factor: Factor, log_density: float) -> str:
    kind = "probability" if factor.distribution.spec.discrete else "density"
    magnitude = "infinite" if log_density > 0 else "0" if log_density < 0 else "undefined"
    return f"its {kind} there is {magnitude}"


def find_censoring_violation(factors: list[Factor], evaluate_at: ValueFunction) -> Error | None:
    for factor in factors:
        for node in np.flatnonzero(
            ~np.isfinite(evaluate_at(build_censored_log_mass(factor)))
        ).tolist():
            cause = f"`{factor.format_label(node)}` is censored to an interval in which "
            cause += f"`{factor.distribution.spec.name}` has no probability"
            fix = "Check its limits. With `dinterval`, 0 means at or below the first cut point."
            return DataError(
                cause + _format_parameters(factor, node, evaluate_at), factor.relation.position, fix
            )
    return None


def _build_impossible_value_error(
    factor: Factor, node: int, description: str, evaluate_at: ValueFunction
) -> Error:
    value, distribution = evaluate_at(factor.x[node : node + 1])[0], factor.distribution.spec
    subject = f"`{factor.format_label(node)}`" + (
        "" if np.isnan(value).any() else f" = {_format_value(value)}"
    )
    cause = f"{subject} is impossible under `{distribution.name}`: {description}"
    cause += _format_parameters(factor, node, evaluate_at)
    fix = ""
    if distribution.name == "dcat" and value == 0:
        fix = (
            f"Categories start at 1. If `{factor.array.name}` holds codes "
            "that start at 0, add 1 to them."
        )
    elif distribution.name == "dbern" and value == 2:
        fix = (
            f"If `{factor.array.name}` is coded 1 and 2, or comes from a "
            "text column, subtract 1 from it."
        )
    elif distribution.name == "dbin" and 0 < value < 1:
        fix = "`dbin` needs the number of successes, not their proportion."
    elif np.isin(value, (-99, -999, -9999)).any():
        fix = "If that code means missing, make it NA."
    elif any(np.isinf(evaluate_at(x)).any() for x in (factor.x, *factor.distribution.parameters)):
        fix = "Look for an infinite value in the data, or for the logarithm of 0."
    elif not distribution.discrete and np.isin(value, (distribution.low, distribution.high)).any():
        fix = "If it was rounded to the end of the range, treat it as censored, or move it inside."
    return (DataError if has_data(factor)[node] else ModelError)(
        cause, factor.relation.position, fix
    )


def _format_parameters(factor: Factor, node: int, evaluate_at: ValueFunction) -> str:
    """Return the parameters of `node` with their values, as in " (given size[i] = 36)"."""
    assert isinstance(factor.relation.statement, tree.Stochastic)
    if (written := factor.relation.distribution_spec) and written.reduce:
        return ""  # the parameters of `factor` are not the arguments as written
    descriptions = []
    names = [parameter.name for parameter in factor.distribution.spec.parameters]
    for k, (expression, parent) in enumerate(
        zip(factor.relation.get_right_side(), factor.get_parents(), strict=False)
    ):
        value = evaluate_at(parent[min(node, parent.shape[0] - 1)][None])[0]
        if not any(find_references(expression)):
            descriptions.append(
                f"{names[k] if k < len(names) else 'a bound'} = {_format_value(value)}"
            )
        elif evaluate_at is not evaluate_constants or not np.isnan(value).any():
            descriptions.append(f"{format_expression(expression)} = {_format_value(value)}")
    return f" (given {', '.join(descriptions)})" if descriptions else ""


def _format_value(value: Floats) -> str:
    parts = [f"{number:.7g}" for number in np.ravel(value)[:_MAX_SHOWN_VALUES]] + ["…"] * (
        value.size > _MAX_SHOWN_VALUES
    )
    return f"({', '.join(parts)})" if value.ndim else parts[0]
