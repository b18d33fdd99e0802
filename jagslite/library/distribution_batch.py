"""The distribution of a batch of nodes: a specification with its parameters and truncation."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jagslite.ir.expr import Expr, apply_piecewise, primitive
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import (
    less,
    log_add_exp,
    log_primitive,
    minimum,
    require_integer,
    require_nonnegative,
    where,
)
from jagslite.ir.refs import ZERO, encode_scalar
from jagslite.ir.small_arrays import broadcast_shapes, has_all, has_any
from jagslite.library import random_variates
from jagslite.library.formulas import (
    build_maximum,
    build_minimum,
    full_like,
    mask_invalid,
    require_ordered,
    round_down,
    round_up,
)
from jagslite.library.shapes import (
    describe_shape,
    reshape_to_rank,
    squeeze_value_axes,
    sum_value_axes,
)
from jagslite.library.special import MAX_ALGEBRAIC_SIZE, log1p, log_diff_exp
from jagslite.library.specs import Condition, DistributionSpec, ShapeError


class _Constraint(NamedTuple):
    phrase: str
    term: Expr
    implied: bool = False


@primitive(partials=lambda y, log_mass: [-1.0])
def truncation_normalizer(log_mass: float) -> float:
    """Return -log_mass, or -inf where rounding could create a false mode; see `limits`."""
    return -log_mass if log_mass > -MAX_ALGEBRAIC_SIZE else -math.inf


def _build_normalizer(log_mass: Expr) -> Expr:
    """Return -log_mass, or -inf for an empty interval. A finite constant is not limited."""
    return apply_piecewise(
        np.isfinite(log_mass.values), Expr.__neg__, truncation_normalizer, log_mass
    )


def _require_at_most(a: Expr, b: Expr) -> Expr:
    """Return the constraint a ≤ b, skipping its construction if the bounds imply it."""
    is_satisfied = a.dag.get_bounds(a.refs)[1] <= b.dag.get_bounds(b.refs)[0]
    return (
        a.wrap_operand(np.zeros(is_satisfied.shape))
        if has_all(is_satisfied)
        else require_ordered(require_nonnegative, a, b)
    )


def build_log_interval_mass(tail: Callable[[Expr, bool], Expr], a: Expr, b: Expr) -> Expr:
    """Return log P(a < X ≤ b), as F(b) S(a) - F(a) S(b), which is accurate in both tails."""
    return log_diff_exp(tail(b, False) + tail(a, True), tail(a, False) + tail(b, True))


class Distribution:
    """A batch of distributions. `dag` is required only if there are no parameters or bounds."""

    def __init__(
        self,
        spec: DistributionSpec,
        parameters: Sequence[Expr],
        lower: Expr | None = None,
        upper: Expr | None = None,
        dag: ExpressionGraph | None = None,
    ) -> None:
        self.spec, self.parameters = spec, tuple(parameters)
        self.lower, self.upper = lower, upper
        self._bounds = [bound for bound in (lower, upper) if bound is not None]
        self._inputs = [*self.parameters, *self._bounds]
        self.dag = self._inputs[0].dag if dag is None else dag

    def take(self, index: Any) -> "Distribution":
        """Return the rows `index` of the batch."""

        def take_rows(x: Any) -> Any:
            return x if x is None or x.shape[0] == 1 else x[index]

        parameters = [take_rows(parameter) for parameter in self.parameters]
        lower, upper = take_rows(self.lower), take_rows(self.upper)
        return Distribution(self.spec, parameters, lower, upper, self.dag)

    def truncate(self, lower: Expr | None, upper: Expr | None) -> "Distribution":
        if self.lower is not None:
            lower = self.lower if lower is None else build_maximum(self.lower, lower)
        if self.upper is not None:
            upper = self.upper if upper is None else build_minimum(self.upper, upper)
        return Distribution(self.spec, self.parameters, lower, upper, self.dag)

    @cached_property
    def arguments(self) -> tuple[Expr, ...]:
        """The parameters at their declared ranks."""
        spec = self.spec
        for bound in self._bounds:
            reshape_to_rank(bound, 0, "a truncation bound")
        if not spec.parameters:
            return self.parameters
        are_scalars = all(len(x.shape) == 1 for x in self.parameters)
        if are_scalars and not (spec.validate_shapes or any(p.rank for p in spec.parameters)):
            return self.parameters
        pairs = [
            (p, reshape_to_rank(argument, p.rank, f"the {p.role} {p.name} of {spec.name}"))
            for p, argument in zip(spec.parameters, self.parameters, strict=True)
        ]
        arrays = [(p, x) for p, x in pairs if p.rank]
        if not spec.validate_shapes and len({x.shape[1] for _, x in arrays}) > 1:
            sizes = " and ".join(
                f"{p.name} is {describe_shape(squeeze_value_axes(x))}" for p, x in arrays
            )
            raise ShapeError(f"the parameters of {spec.name} differ in size: {sizes}")
        arguments = tuple(x for _, x in pairs)
        if spec.validate_shapes:
            spec.validate_shapes(*arguments)
        return arguments

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one value, without axes of length 1."""
        spec, arguments = self.spec, self.arguments
        if spec.observable and not spec.parameters:
            return squeeze_value_axes(spec.observable.build(*arguments)).shape[1:]
        if spec.get_size:
            return (spec.get_size(*arguments),) * spec.rank
        if spec.get_value_shape:
            return tuple(extent for extent in spec.get_value_shape(*arguments) if extent != 1)
        sizes = [x.shape[1] for x in arguments if len(x.shape) > 1]
        return (sizes[-1],) * spec.rank if spec.rank and sizes[-1] > 1 else ()

    @cached_property
    def _limited(self) -> "Distribution":
        """The same distribution, with parameters at which its truncated mass is accurate."""
        spec = self.spec
        if not spec.limit_spread or len(self._bounds) < 2 or self.arguments[1].is_constant:
            return self
        parameters = spec.limit_spread(*self.build_support_bounds(), *self.arguments)
        return Distribution(replace(spec, limit_spread=None), parameters, self.lower, self.upper)

    def _make_constant(self, value: float) -> Expr:
        return Expr(self.dag, np.array([encode_scalar(value)]))

    def _broadcast_to_batch(self, result: Expr, *others: Expr) -> Expr:
        size = broadcast_shapes(*{x.shape[:1] for x in (result, *others, *self._inputs)})
        return result.broadcast_to(size + result.shape[1:])

    def reshape_value(self, x: Expr) -> Expr:
        if self.spec.get_value_shape:
            return x.reshape(x.shape[0], *self.spec.get_value_shape(*self.arguments))
        rank = self.spec.rank
        return reshape_to_rank(x, rank, f"the value of {self.spec.name}") if rank else x

    def _evaluate_conditions(
        self, conditions: Iterable[Condition], *operands: Expr
    ) -> list[_Constraint]:
        return [
            _Constraint(c.phrase, sum_value_axes(c.formula(*operands)), c.implied)
            for c in conditions
        ]

    def _collect_parameter_constraints(self, include_implied: bool) -> list[_Constraint]:
        spec = self.spec
        constraints = [
            _Constraint(f"the {p.role} {p.name} {c.phrase}", sum_value_axes(c.formula(x)))
            for p, x in zip(spec.parameters, self.arguments, strict=False)
            for c in p.domain
            if include_implied or not c.implied
        ]
        joint = [c for c in spec.parameter_conditions if include_implied or not c.implied]
        return constraints + self._evaluate_conditions(joint, *self.arguments)

    def _collect_value_constraints(self, x: Expr, include_implied: bool) -> list[_Constraint]:
        spec, is_latent = self.spec, not x.is_constant
        constraints = []
        if spec.discrete:
            constraints.append(
                _Constraint("the value must be a whole number", sum_value_axes(require_integer(x)))
            )
        lower_bounds, upper_bounds = [], []
        if spec.low > -math.inf:
            lower_bounds.append((f"must not be below {spec.low:g}", x.wrap_operand(spec.low)))
        if spec.high < math.inf:
            upper_bounds.append((f"must not exceed {spec.high:g}", x.wrap_operand(spec.high)))
        for bounds, limit, bound, phrase in (
            (
                lower_bounds,
                spec.lower_bound,
                self.lower,
                "must not be below the lower truncation bound",
            ),
            (
                upper_bounds,
                spec.upper_bound,
                self.upper,
                "must not exceed the upper truncation bound",
            ),
        ):
            if limit and (include_implied or not limit.implied):
                bounds.append((limit.phrase, limit.formula(*self.arguments)))
            if bound is not None:
                bounds.append((phrase, bound))
            for description, bound_value in bounds:
                term = (
                    _require_at_most(bound_value, x)
                    if bounds is lower_bounds
                    else _require_at_most(x, bound_value)
                )
                constraints.append(_Constraint(f"the value {description}", sum_value_axes(term)))
        # Transforms keep a latent value in its support, but observed values must be checked.
        conditions = [
            c for c in spec.value_conditions if include_implied or not (c.implied and is_latent)
        ]
        return constraints + self._evaluate_conditions(
            [*conditions, *spec.latent_conditions * is_latent], x, *self.arguments
        )

    def _sum_constraints(self, constraints: Iterable[_Constraint], start: Expr) -> Expr:
        return sum((term for _, term, _ in constraints if has_any(term.refs != ZERO)), start)

    @cached_property
    def _validity(self) -> Expr:
        return self._sum_constraints(
            self._collect_parameter_constraints(include_implied=False), self._make_constant(0.0)
        )

    def build_parameter_constraints(self) -> list[tuple[str, Expr]]:
        """Return each parameter constraint's description, and a term that is 0 where it holds."""
        constraints = self._collect_parameter_constraints(include_implied=True)
        if self._bounds and self.spec.tail:
            term = require_nonnegative(self._limited._truncated_mass + np.finfo(float).max)
            constraints.append(
                _Constraint("the truncation bounds must enclose some probability", term)
            )
        return [
            (constraint.phrase, self._broadcast_to_batch(constraint.term))
            for constraint in constraints
        ]

    def build_value_constraints(self, x: Expr) -> list[tuple[str, Expr]]:
        constraints = self._collect_value_constraints(self.reshape_value(x), include_implied=True)
        return [
            (constraint.phrase, self._broadcast_to_batch(constraint.term, x))
            for constraint in constraints
        ]

    def _build_unconstrained_density(self, x: Expr) -> Expr:
        """Return the log density, with the truncation's normaliser but without any constraint."""
        spec = self.spec
        if not (self._bounds and spec.tail):
            return spec.log_density(x, *self.arguments)
        if spec.far_tail_density:
            density = spec.far_tail_density(x, *self._build_truncation_bounds(), *self.arguments)
            if density is not None:
                return density
        return spec.log_density(x, *self.arguments) + _build_normalizer(self._truncated_mass)

    def log_density(self, x: Expr) -> Expr:
        """Return the normalised log density; -inf or NaN for an invalid parameter or value."""
        x = self.reshape_value(x)
        density = self._limited._build_unconstrained_density(x)
        constraints = self._collect_parameter_constraints(
            include_implied=False
        ) + self._collect_value_constraints(x, include_implied=False)
        return self._broadcast_to_batch(self._sum_constraints(constraints, density), x)

    def _build_truncation_bounds(self) -> tuple[Expr, Expr]:
        """Return the truncation bounds: infinite where absent, and integers for a count."""
        lower = self._make_constant(-math.inf) if self.lower is None else self.lower
        upper = self._make_constant(math.inf) if self.upper is None else self.upper
        if self.spec.discrete and self._bounds:
            return round_up(lower), round_down(upper)
        return lower, upper

    def build_support_bounds(self) -> tuple[Expr, Expr]:
        """Return the lower and upper bounds of each element."""
        spec = self.spec
        low = (
            spec.lower_bound.formula(*self.arguments)
            if spec.lower_bound
            else self._make_constant(spec.low)
        )
        high = (
            spec.upper_bound.formula(*self.arguments)
            if spec.upper_bound
            else self._make_constant(spec.high)
        )
        if self._bounds:
            lower, upper = self._build_truncation_bounds()
            low, high = build_maximum(low, lower), build_minimum(high, upper)
        return (low, high) if self.shape else (squeeze_value_axes(low), squeeze_value_axes(high))

    def log_tail(self, x: Expr, upper: bool) -> Expr:
        """Return log P(X > x) if `upper`, else log P(X ≤ x), before truncation."""
        spec = self.spec
        assert spec.tail is not None
        x = round_down(x) if spec.discrete else build_minimum(build_maximum(x, spec.low), spec.high)
        return spec.tail(x, upper, *self.arguments)

    def _build_interval_mass(self, lower: Expr, upper: Expr) -> Expr:
        """Return log P(lower ≤ X ≤ upper) before truncation, from only the necessary tails."""
        spec = self.spec
        kinds = (lower.values <= spec.low) + 2 * (upper.values >= spec.high)
        if kinds.min(initial=3) < kinds.max(initial=0):
            refs = np.empty(kinds.shape, np.int64)
            for kind in np.unique(kinds):
                rows = np.flatnonzero(kinds == kind)
                part = Distribution(spec, self.parameters, lower, upper).take(rows)
                refs[rows] = part._truncated_mass.refs
            return Expr(self.dag, refs)
        below = lower - 1.0 if spec.discrete else lower
        match kinds.min(initial=3):
            case 0:
                return build_log_interval_mass(self.log_tail, below, upper)
            case 1:
                return self.log_tail(upper, False)
            case 2:
                return self.log_tail(below, True)
        return full_like(lower, 0.0)

    @cached_property
    def _truncated_mass(self) -> Expr:
        return self._build_interval_mass(*self._build_truncation_bounds())

    def log_mass(self, lower: Expr | None, upper: Expr | None) -> Expr:
        """Return log P(lower ≤ X ≤ upper); -inf or NaN for an invalid parameter."""
        outer = self._limited
        inner = outer.truncate(lower, upper)
        mass = inner._truncated_mass + self._validity
        return inner._broadcast_to_batch(
            mass + _build_normalizer(outer._truncated_mass) if self._bounds else mass
        )

    def quantile(self, log_odds: Expr) -> Expr:
        """Return the untruncated quantile at ilogit(log_odds), clipped to the support."""
        assert self.spec.quantile is not None
        low, high = self.build_support_bounds()
        return build_minimum(
            build_maximum(self.spec.quantile(log_odds, *self.arguments), low), high
        )

    def build_truncated_quantile(self, probability: Expr) -> Expr:
        """Return the quantile of the truncated distribution at `probability`."""
        if self._limited is not self:
            return self._limited.build_truncated_quantile(probability)
        lower, upper = self._build_truncation_bounds()
        below, above = (
            log_primitive(probability) + self._truncated_mass,
            log1p(-probability) + self._truncated_mass,
        )
        if self.lower is not None:
            below = log_add_exp(below, self.log_tail(lower - float(self.spec.discrete), False))
        if self.upper is not None:
            above = log_add_exp(above, self.log_tail(upper, True))
        # An interval without mass has no quantile, although `below - above` may be finite.
        has_mass = require_nonnegative(self._truncated_mass + np.finfo(float).max)
        return mask_invalid(has_mass, self.quantile(below - above))

    def draw(self, count: int) -> Expr:
        """Return `count` independent draws; NaN for an invalid parameter."""
        spec = self.spec

        def allocate_stream_ids(*shape: int) -> Expr:
            stream_ids = self.dag.allocate_stream_ids(count * math.prod(shape))
            return self._make_constant(0.0).wrap_operand(stream_ids.reshape(count, *shape))

        if spec.observable:
            x = spec.observable.build(*self.parameters)
            return x.broadcast_to((count, *x.shape[1:]))
        assert spec.draw is not None
        if not self._bounds:
            x = spec.draw(allocate_stream_ids, *self.arguments)
        elif spec.truncated_draw:
            x = spec.truncated_draw(
                allocate_stream_ids, *self.build_support_bounds(), *self.arguments
            )
        else:
            probability = random_variates.uniform(allocate_stream_ids(), 0.0, 1.0)
            if spec.has_slow_quantile:  # the quantile of NaN costs nothing
                x = spec.draw(allocate_stream_ids, *self.arguments)
                low, high = self.build_support_bounds()
                is_inside = less(low, x) * less(x, high)
                probability = where(is_inside, math.nan, probability)
                x = where(is_inside, x, self.build_truncated_quantile(probability))
            else:
                x = self.build_truncated_quantile(probability)
        if self._bounds and not spec.discrete:
            x = random_variates.clip_to_interior(x, *self.build_support_bounds())
        return squeeze_value_axes(mask_invalid(self._validity.reshape(-1, *(1,) * spec.rank), x))

    def build_support_point(self) -> Expr:
        """Return a valid central value that is cheap to compute, for initialisation."""
        spec = self.spec
        if spec.support_point is None:
            return self._broadcast_to_batch(self.build_truncated_quantile(self._make_constant(0.5)))
        x = squeeze_value_axes(spec.support_point(*self.arguments or [self._make_constant(0.0)]))
        if not self._bounds:
            return self._broadcast_to_batch(x)
        low, high = self.build_support_bounds()
        if spec.discrete:
            return self._broadcast_to_batch(build_minimum(build_maximum(x, low), high))
        offset = build_minimum(0.5 * (high - low), 1.0)
        if spec.scale:
            offset = minimum(offset, spec.scale(*self.arguments))
        return self._broadcast_to_batch(
            where(less(low, x), where(less(x, high), x, high - offset), low + offset)
        )
