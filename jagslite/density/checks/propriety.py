"""Evidence that flat priors leave the posterior without a finite integral.

A conditional density that has no finite integral at a typical position shows that the joint
density has none. Every test here is therefore sufficient, and none is necessary.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jagslite.density.checks.node_densities import (
    NodeDensities,
    build_scale,
    collect_variables,
    find_node,
    is_unbounded,
    split_independent,
)
from jagslite.density.checks.rays import MAX_DROP, RayScanner, move_along_ray
from jagslite.density.checks.recession import RecessionCone, mark_nonlinear
from jagslite.density.latent_nodes import LOCATION_FAMILIES
from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import log, minimum
from jagslite.jit.pointers import Floats, Ints
from jagslite.library.fields import list_flat_directions

_MAX_INDEPENDENT_SETS = 64
_MAX_SCALES = 32  # flat nodes that are each tested as a scale with too few groups
_MAX_GROUPS = 64  # nodes that share such a scale
_MAX_MARGINAL_DROP = 50.0  # a marginal density is not accurate enough to trust a lower plateau
_MAX_NAMED_NODES = 4


class Divergence(NamedTuple):
    """The integral diverges as `variables` move, each to its limit in `limits`."""

    variables: Ints
    limits: Floats


def find_flat_variables(latent: list[Factor]) -> Ints:
    return collect_variables([factor for factor in latent if factor.distribution.spec.is_improper])


def has_improper_prior(latent: list[Factor]) -> bool:
    return any(f.distribution.spec.is_improper or any(_find_flat_fields(f)) for f in latent)


def _find_flat_fields(factor: Factor) -> Iterator[tuple[Ints, Floats]]:
    """Yield the variables of each intrinsic field, with the directions in which it is flat.

    Although a field sums to 0, these include the levels of its islands, or a linear trend.
    """
    for row, basis in enumerate(bases := list_flat_directions(factor.distribution)):
        if len(basis):
            fields = (factor.x if len(bases) == 1 else factor.x[row]).reshape(-1, basis.shape[1])
            yield from ((refs, basis) for refs in fields.refs[fields.is_symbolic.all(axis=1)])


def find_joint_divergence(model: NodeDensities, flat: Ints) -> Divergence | None:
    """Search the joint density, with random effects fixed relative to their priors."""
    if len(flat) and (divergence := _find_flat_divergence(model, flat)):
        return divergence
    dag = model.dag
    for refs, basis in (field for factor in model.latent for field in _find_flat_fields(factor)):
        field = Expr(dag, refs)
        shifted, values = model.add_variables(field)
        shifted, levels = shifted.add_variables(field.wrap_operand(np.zeros(len(basis))))
        shifts = Expr(dag, levels).dot(basis.T)
        shifted = shifted.substitute(refs, (Expr(dag, values) + shifts).refs)
        if divergence := _search_cone(shifted, np.concatenate([levels, flat])):
            variables = divergence.variables.copy()
            is_level = np.isin(variables, levels)
            first_areas = refs[basis.argmax(axis=1)]
            variables[is_level] = first_areas[levels.searchsorted(variables[is_level])]
            return divergence._replace(variables=variables)
    return None


def _search_cone(model: NodeDensities, variables: Ints) -> Divergence | None:
    cone = RecessionCone.build(model, variables)
    if not cone or (direction := cone.find_direction()) is None:
        return None
    moved = np.abs(direction) > 1e-6 * np.abs(direction).max()
    return Divergence(variables[moved], np.sign(direction[moved]) * np.inf)


def _find_flat_divergence(model: NodeDensities, flat: Ints) -> Divergence | None:
    shifted = model.noncenter(rescale=False)
    if divergence := _search_cone(shifted, flat) or _scan_axes(_build_scanner(shifted), flat):
        return divergence
    centered = shifted.center(flat)
    scales = [scale.refs.ravel() for f in centered.factors if (scale := build_scale(f))]
    flat_scales = flat[model.dag.mark_ancestors(np.concatenate([NO_NODES, *scales]))[flat]]
    if not len(flat_scales):
        return None
    divergence = _scan_axes(_build_scanner(model.noncenter(rescale=True)), flat_scales)
    for variable in flat_scales[:_MAX_SCALES, None]:
        divergence = divergence or _scan_scale(centered, variable, np.setdiff1d(flat, flat_scales))
    return divergence


def find_marginal_divergence(terms: Terms, position: Floats, flat: Ints) -> Divergence | None:
    """Search the density `terms` that a chain samples, from which the plan removed nodes."""
    values = terms.select_dependent(flat).build_term_values().refs
    return _scan_axes(RayScanner(terms.dag, values, position), flat, max_drop=_MAX_MARGINAL_DROP)


def _build_scanner(model: NodeDensities) -> RayScanner:
    return RayScanner(model.dag, model.build_log_densities(), model.position)


def _scan_axes(
    scanner: RayScanner, variables: Ints, max_drop: float = MAX_DROP
) -> Divergence | None:
    """Move each variable by itself to each end of its range that is infinite or 0."""
    dag = scanner.dag
    for members in split_independent(dag, scanner.log_densities, variables, _MAX_INDEPENDENT_SETS):
        low, high = dag.low[members], dag.high[members]
        for sign, near, far in ((1.0, low, high), (-1.0, high, low)):
            origin = np.where(np.isfinite(near), near, 0.0)
            if (unbounded := np.isinf(far)).any():
                points = partial(move_along_ray, origin[unbounded], sign)
                diverges = scanner.find_nondecaying(
                    members[unbounded], points, 1.0, max_drop=max_drop
                )
                if diverges.any():
                    return Divergence(members[unbounded][diverges][:1], np.array([sign * np.inf]))
            if (at_zero := near == 0).any():
                start = sign * np.minimum(np.abs(far[at_zero]) / 2, 1.0)
                diverges = scanner.find_nondecaying(
                    members[at_zero], partial(np.divide, start), -1.0, max_drop=max_drop
                )
                if diverges.any():
                    return Divergence(members[at_zero][diverges][:1], np.zeros(1))
    return None


def _scan_scale(model: NodeDensities, variable: Ints, locations: Ints) -> Divergence | None:
    """Test whether too few nodes share the scale that `variable` sets (Hobert and Casella 1996).

    Their density falls as the scale s grows. However, the k directions of those nodes and of the
    flat `locations` that nothing else constrains widen with it, which multiplies the mass by sᵏ.
    """
    dag = model.dag
    if np.isfinite(dag.high[variable] - dag.low[variable]).all():
        return None
    scaled: list[Factor] = []
    remaining: list[list[Factor]] = [[], []]
    for group, others in zip((model.latent, model.observed), remaining, strict=True):
        for factor in group:
            is_scaled = np.zeros(len(factor), bool)
            name = factor.distribution.spec.name
            if (
                name in LOCATION_FAMILIES
                and is_unbounded(factor)
                and (scale := build_scale(factor))
            ):
                is_scaled |= gather_mask(dag.mark_descendants(variable), scale.refs)
            for selected, target in ((is_scaled, scaled), (~is_scaled, others)):
                target += [factor.take(np.flatnonzero(selected))] if selected.any() else []
    if not 0 < sum(map(len, scaled)) <= _MAX_GROUPS:
        return None
    moving = np.union1d(locations, collect_variables(scaled))
    means = np.concatenate([f.distribution.parameters[0].refs.ravel() for f in scaled])
    scales = concatenate([scale for f in scaled if (scale := build_scale(f))])
    # A variable widens only if the scaled nodes read it through their means alone, and linearly.
    nonlinear = np.flatnonzero(mark_nonlinear(dag, moving) & dag.mark_ancestors(means))
    others_read = [p.refs.ravel() for f in scaled for p in f.distribution.parameters[1:]]
    moving = moving[~dag.mark_ancestors(np.concatenate([nonlinear, *others_read]))[moving]]
    cone = RecessionCone.build(replace(model, latent=remaining[0], observed=remaining[1]), moving)
    if not cone or not (dimension := cone.compute_dimension()):
        return None
    volume = float(dimension) * log(scales.reduce(minimum).reshape(1))
    log_masses = np.concatenate([model.build_log_densities(), volume.refs])
    return _scan_axes(RayScanner(dag, log_masses, model.position), variable)


def build_divergence_error(latent: list[Factor], divergence: Divergence) -> ModelError:
    nodes = [find_node(latent, variable) for variable in divergence.variables[:_MAX_NAMED_NODES]]
    names = [
        f"`{label}`"
        if factor.distribution.spec.is_improper
        else f"the level of the island of `{label}`"
        for factor, label in nodes
    ]
    if (unnamed_count := len(divergence.variables) - len(names)) > 0:
        names.append(f"{unnamed_count} more")
    if len(names) == 1:
        limit = {np.inf: "+infinity", -np.inf: "-infinity"}.get(divergence.limits[0], "0")
        cause = f"{names[0]} has a flat prior, and the data do not stop it from going to {limit}"
        fix = f"Give {names[0]} a proper prior."
    else:
        cause = (
            f"{', '.join(names[:-1])} and {names[-1]} have flat priors, and the data do not stop "
            "them from going to infinity together"
        )
        fix = "Give them proper priors, or look for collinear covariates and for separation."
    return ModelError(
        f"the posterior is not a proper distribution: {cause}", nodes[0][0].relation.position, fix
    )
