"""The functions derived from a distribution: dfoo, pfoo, qfoo, logdensity.foo, cdf.foo, etc."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from jagslite.ir.expr import Expr, primitive
from jagslite.ir.functions import exp, require_nonnegative
from jagslite.ir.refs import ZERO
from jagslite.library.distribution_batch import Distribution
from jagslite.library.formulas import mask_invalid
from jagslite.library.shapes import describe_shape, squeeze_value_axes, sum_value_axes
from jagslite.library.special import logit
from jagslite.library.specs import DistributionSpec, FunctionSpec, ShapeError, declare_function

_Formula = Callable[[Distribution, Expr], Expr]


@primitive(partials=lambda y, density, condition, x: [1.0, 0.0, 0.0])
def _restrict_to_support(log_density: float, condition: float, x: float) -> float:
    value = log_density if condition == 0.0 else -math.inf
    return value if x == x else math.nan


def _sum_constraints(constraints: list[tuple[str, Expr]], like: Expr) -> Expr:
    return sum((term for _, term in constraints), like.wrap_operand(np.zeros(1)))


def _build_log_density(distribution: Distribution, x: Expr) -> Expr:
    if squeeze_value_axes(x).shape[1:] != distribution.shape:
        expected = describe_shape(x.wrap_operand(np.zeros((1, *distribution.shape))))
        raise ShapeError(
            f"a value of this {distribution.spec.name} is {expected}, not {describe_shape(x)}"
        )
    support_constraint = _sum_constraints(distribution.build_value_constraints(x), x)
    density = distribution.spec.log_density(distribution.reshape_value(x), *distribution.arguments)
    return (
        _restrict_to_support(density, support_constraint, sum_value_axes(x))
        if (support_constraint.refs != ZERO).any()
        else density
    )


def _build_cdf(distribution: Distribution, x: Expr) -> Expr:
    link = distribution.spec.cdf
    return link(x, *distribution.arguments) if link else exp(distribution.log_tail(x, False))


def _build_quantile(distribution: Distribution, p: Expr) -> Expr:
    return mask_invalid(
        require_nonnegative(p) + require_nonnegative(1.0 - p), distribution.quantile(logit(p))
    )


def _build_density(distribution: Distribution, x: Expr) -> Expr:
    return exp(_build_log_density(distribution, x))


def _build_hazard(distribution: Distribution, x: Expr) -> Expr:
    below = x - 1.0 if distribution.spec.discrete else x
    return exp(_build_log_density(distribution, x) - distribution.log_tail(below, True))


# OpenBUGS's families of functions, by prefix: the formula, and whether it needs `spec.tail`.
_PROPERTIES: dict[str, tuple[_Formula, bool]] = {
    "pdf": (_build_density, False),
    "dev": (lambda distribution, x: -2.0 * _build_log_density(distribution, x), False),
    "cdf": (_build_cdf, True),
    "rel": (lambda distribution, x: exp(distribution.log_tail(x, True)), True),
    "haz": (_build_hazard, True),
}


def _is_scalar(spec: DistributionSpec) -> bool:
    return spec.rank == 0 and not any(parameter.rank for parameter in spec.parameters)


def _derive_function(
    spec: DistributionSpec, name: str, first_argument: str, meaning: str, formula: _Formula
) -> FunctionSpec:
    def build_batch(x: Expr, *parameters: Expr) -> Expr:
        distribution = Distribution(replace(spec, latent_conditions=()), parameters)
        return mask_invalid(
            _sum_constraints(distribution.build_parameter_constraints(), x),
            formula(distribution, x),
        )

    def build_elementwise(*arguments: Expr) -> Expr:
        shape = np.broadcast_shapes(*(x.shape for x in arguments))
        columns = [x if math.prod(x.shape) == 1 else x.broadcast_to(shape) for x in arguments]
        result = build_batch(*(x.reshape(-1) for x in columns))
        return result.broadcast_to((math.prod(shape),)).reshape(*shape)

    arguments = ", ".join([first_argument, *(parameter.name for parameter in spec.parameters)])
    build = build_elementwise if _is_scalar(spec) else build_batch
    return declare_function(name, arguments, meaning, build, elementwise=_is_scalar(spec))


def derive_density_functions(spec: DistributionSpec) -> tuple[FunctionSpec, FunctionSpec]:
    """Return `logdensity.foo` and `dfoo`."""
    stem = spec.name.removeprefix("d")
    return (
        _derive_function(spec, f"logdensity.{stem}", "x", "Log density", _build_log_density),
        _derive_function(spec, f"d{stem}", "x", "Density", _build_density),
    )


def derive_functions(spec: DistributionSpec) -> Iterator[FunctionSpec]:
    if not spec.parameters:
        return
    stem = spec.name.removeprefix("d")
    log_density, density = derive_density_functions(spec)
    yield log_density
    if _is_scalar(spec) and spec.tail:
        yield density
        yield _derive_function(spec, f"p{stem}", "x", "P(X ≤ x)", _build_cdf)
        yield _derive_function(spec, f"q{stem}", "prob", "Quantile", _build_quantile)


def derive_property_function(spec: DistributionSpec, prefix: str, name: str) -> FunctionSpec | None:
    """Return the function `name` of the family `prefix`, such as "cdf", if `spec` has one."""
    if prefix not in _PROPERTIES or not spec.parameters:
        return None
    formula, needs_tail = _PROPERTIES[prefix]
    return None if needs_tail and not spec.tail else _derive_function(spec, name, "x", "", formula)
