"""The right side of a `~`: its distribution, parameters and bounds."""

from jagslite import library
from jagslite.errors import ModelError
from jagslite.graph import suggestions
from jagslite.graph.arrays import (
    CensoringBounds,
    IterationSpace,
    Relation,
)
from jagslite.graph.expressions import Evaluator, check_arity
from jagslite.language import format_expression, tree


def find_distribution_spec(relation: Relation) -> library.DistributionSpec | None:
    """Return the specification of the distribution of `relation`, or None for a `<-`."""
    if isinstance(relation.statement, tree.Deterministic):
        return None
    call = relation.statement.distribution
    spec = library.find_distribution(call.name)
    if spec is None:
        fix = suggestions.suggest_distribution_fix(call.name, library.get_distribution_names())
        if library.find_function(call.name):
            fix = f"`{call.name}` is a function: it follows `<-`, not `~`."
        raise ModelError(f"there is no distribution `{call.name}`", call.position, fix)
    if not spec.arity[0] <= len(call.arguments) <= spec.arity[1]:
        names = ", ".join(parameter.name for parameter in spec.parameters)
        check_arity(call, spec.arity, f"It is written `{call.name}({names})`.")
    return spec


def build_distribution(
    evaluator: Evaluator, relation: Relation, space: IterationSpace
) -> tuple[library.Distribution, CensoringBounds]:
    """Return the distribution of `relation` and, if `I(,)` means censoring here, its bounds."""
    statement, spec = relation.statement, relation.distribution_spec
    assert isinstance(statement, tree.Stochastic) and spec
    call, bounds = statement.distribution, statement.bounds
    parameters = [evaluator.evaluate_expression(argument, space) for argument in call.arguments]
    bound_expressions = (bounds.lower, bounds.upper) if bounds else (None, None)
    lower, upper = (evaluator.evaluate_optional(bound, space) for bound in bound_expressions)
    is_censored = False
    if bounds and (lower or upper):
        if any(bound and len(bound.shape) > 1 for bound in (lower, upper)):
            raise ModelError(f"the bounds in `{bounds.kind}(,)` must be scalars", bounds.position)
        is_censored = bounds.kind == "I" and any(p.is_symbolic.any() for p in parameters)
        if not spec.is_truncatable and not (is_censored and spec.rank == 0):
            raise ModelError(f"`{call.name}` cannot be truncated", bounds.position)
    try:
        truncation = (None, None) if is_censored else (lower, upper)
        spec, arguments = spec.reduce(*parameters) if spec.reduce else (spec, parameters)
        distribution = library.Distribution(spec, arguments, *truncation, evaluator.dag)
        _ = distribution.shape
    except library.ShapeError as error:
        raise ModelError(f"in `{format_expression(call)}`, {error}", call.position) from None
    return distribution, (lower, upper) if is_censored else None
