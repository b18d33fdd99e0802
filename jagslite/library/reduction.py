"""Distributions that are another one with computed parameters, and so get its samplers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jagslite.ir.expr import Expr
from jagslite.library.distribution_batch import Distribution
from jagslite.library.shapes import reshape_to_rank
from jagslite.library.specs import DistributionSpec, Parameter, StreamIdAllocator


def define_by_reduction(
    name: str,
    meaning: str,
    parameters: tuple[Parameter, ...],
    target: DistributionSpec,
    convert: Callable[..., tuple[Expr, ...]],
    **traits: Any,
) -> DistributionSpec:
    """Return the distribution `name`, which is `target` with the parameters `convert(...)`."""

    def reduce(*arguments: Expr) -> tuple[DistributionSpec, tuple[Expr, ...]]:
        declared = [
            reshape_to_rank(x, p.rank, f"the {p.role} {p.name} of {name}")
            for p, x in zip(parameters, arguments, strict=False)
        ]
        return target, convert(*declared, *arguments[len(declared) :])

    def build_target(*arguments: Expr) -> Distribution:
        spec, converted = reduce(*arguments)
        return Distribution(replace(spec, latent_conditions=()), converted)

    def draw(allocate_ids: StreamIdAllocator, *arguments: Expr) -> Expr:
        assert target.draw
        return target.draw(allocate_ids, *build_target(*arguments).arguments)

    return DistributionSpec(
        name,
        meaning,
        parameters,
        lambda x, *arguments: build_target(*arguments).log_density(x),
        support_point=lambda *arguments: build_target(*arguments).build_support_point(),
        draw=target.draw and draw,
        rank=target.rank,
        discrete=target.discrete,
        low=target.low,
        high=target.high,
        validate_shapes=lambda *arguments: build_target(*arguments).arguments,
        reduce=reduce,
        **traits,
    )
