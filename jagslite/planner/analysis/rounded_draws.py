"""Corrections to a log density for values that have rounded to a bound.

Under a gamma, beta or Dirichlet prior with the shape s, the distance d from a bound has a density
∝ d^(s − 1). If s is tiny, much of its mass lies below the smallest distance d₀ of a draw.
The value then no longer gives log d, which any update that changes s needs.
  - If a kernel holds a coordinate of the variable, log d is read from the coordinate.
  - For any other kernel the value d₀ stands for all of (0, d₀], whose mass is ∝ d₀^s / s.
Such a kernel marginalises the coordinate, which is therefore redrawn before its next update:
log d = log d₀ − E/s, for a standard exponential E (van Dyk and Park 2008).
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add

import numpy as np

from jagslite.density.bounded_effects import MIN_DISTANCE
from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.reference_distribution import ReferenceDistribution
from jagslite.density.transform import Transform
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import equal, less, log, maximum
from jagslite.jit.pointers import Ints, Mask
from jagslite.library import random_variates
from jagslite.library.formulas import build_rounded_log
from jagslite.library.random_variates import MAX_PROBABILITY_DRAW, MIN_POSITIVE_DRAW
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.planner.analysis.coordinates import find_transforms
from jagslite.planner.state import PlannerState

_FAMILIES = "dgamma", "dbeta", "ddirch"
# With a smaller s, one coordinate of a simplex would absorb the digits of the others.
_MIN_REDRAWN_SHAPE = 1e-8
_MIN_UNROUNDED_SHAPE = 0.4  # which puts about 1e-6 of the mass within 1e-16 of a bound


def build_swap_density(
    state: PlannerState, reference: ReferenceDistribution, log_beta: Expr, beta: Expr
) -> Expr:
    """Return the log density of `state`, up to terms that are free of `log_beta`.

    The reference distribution raises a tiny shape a to a′, so that s = a′ + β(a − a′).
    """
    dag, transforms = state.dag, find_transforms(state.kernels)
    density = state.terms.select_dependent(log_beta.refs).build_sum()
    originals = {id(factor.x): factor for factor in state.joint.latent}
    for factor in reference.factors:
        original = originals.get(id(factor.x), factor)
        if original is factor:
            continue
        has_exact_draws = np.isin(factor.x.refs, state.chain_variables)
        for transform in transforms:
            is_transformed = np.isin(factor.x.refs, transform.variables)
            if is_transformed.any():
                has_exact_draws &= ~is_transformed
                logs, definitions = _define_logs(factor, is_transformed, transform)
                density = Expr(dag, dag.substitute(density.refs, logs, definitions))
        if has_exact_draws.any():
            pairs = zip(original.distribution.arguments, factor.distribution.arguments, strict=True)
            shapes = [raised + beta * (shape - raised) for shape, raised in pairs]
            density -= _build_log_shapes(factor, shapes)[has_exact_draws].sum()
    return density


def _has_unknown_shape(factor: Factor) -> bool:
    if factor.distribution.spec.name not in _FAMILIES:
        return False
    return not all(x.is_constant for x in _get_shapes(factor))


def _get_shapes(factor: Factor) -> Sequence[Expr]:
    return factor.distribution.arguments[: 1 + _is_beta(factor)]


def _is_beta(factor: Factor) -> bool:
    return factor.distribution.spec.name == "dbeta"


def find_unknown_shape_variables(state: PlannerState) -> Ints:
    """Return the variables whose rounding to a bound affects the update of an unknown shape."""
    factors = filter(_has_unknown_shape, state.latent.factors)
    return np.concatenate([NO_NODES, *(f.x.refs[f.x.is_symbolic] for f in factors)])


def find_rounding_variables(state: PlannerState) -> Ints:
    """Return the variables whose priors may have mass where their values round to a bound."""
    parts = [
        factor.x.refs[factor.x.is_symbolic]
        for factor in state.latent.factors
        if factor.distribution.spec.name in _FAMILIES
        and not all((shape.values >= _MIN_UNROUNDED_SHAPE).all() for shape in _get_shapes(factor))
    ]
    return np.concatenate([NO_NODES, *parts])


def build_rounded_mass_terms(state: PlannerState, variables: Ints) -> list[Expr]:
    """Return the terms that an update of unknown shapes needs, if `variables` have exact draws."""
    corrections, factors = [], [f for f in state.latent.factors if _has_unknown_shape(f)]
    for factor in LatentNodes(state.dag, factors).select_factors(variables) if factors else ():
        log_shapes = _build_log_shapes(factor, factor.distribution.arguments)
        corrections.append(-log_shapes[factor.x.is_symbolic])
    return corrections


def add_rounded_mass(state: PlannerState, variables: Ints) -> Terms:
    """Return `state.terms` for a kernel of `variables`, with the mass of other rounded values."""
    dag, corrections = state.dag, []
    for factor, others in _select_factors(state, variables):
        is_other = gather_mask(dag.build_mask(others), factor.x.refs)
        for _, is_exact, shape in _list_bounds(factor, factor.distribution.arguments):
            # A variable with an exact update has its correction in the terms already.
            is_missing = is_other & ~gather_mask(
                dag.mark_ancestors(state.terms.refs), is_exact.refs
            )
            corrections.append(((is_exact - 1.0) * build_rounded_log(shape))[is_missing])
    return state.terms + Terms.from_expressions(dag, corrections) if corrections else state.terms


def build_distance_draws(state: PlannerState, transform: Transform) -> list[TransitionKernel]:
    """Return the kernels that redraw the coordinates of rounded values, if others change s."""
    dag, kernels = state.dag, []
    for factor, others in _select_factors(state, transform.variables):
        is_selected = np.isin(transform.source_variables, factor.x.refs)
        if not (is_selected.any() and _mark_shape_ancestors(factor)[others].any()):
            continue
        inverse, mask = transform.inverse.refs[is_selected], factor.x.is_symbolic
        for distance, is_exact, shape in _list_bounds(factor, factor.distribution.arguments):
            rate = maximum(shape, _MIN_REDRAWN_SHAPE).broadcast_to(mask.shape)[mask]
            excess = random_variates.gamma(dag.allocate_stream_ids(len(rate.refs)), 1.0, rate)
            logs = log(distance[mask])
            draws = logs + (is_exact[mask] - 1.0) * excess
            inverse = dag.substitute(inverse, logs.refs, draws.refs, is_recursive=False)
        kernels.append(build_assignment_kernel(transform.u[is_selected], Expr(dag, inverse)))
    return kernels


def find_exact_logs(state: PlannerState) -> Iterator[tuple[Ints, Ints]]:
    """Yield the nodes log d whose shapes are eliminated, and their expressions in coordinates."""
    for factor in filter(_has_unknown_shape, state.latent.factors):
        for transform in find_transforms(state.kernels):
            is_transformed = gather_mask(state.dag.build_mask(transform.variables), factor.x.refs)
            if is_transformed.any() and _has_eliminated_shape(state, factor):
                yield _define_logs(factor, is_transformed, transform)


def _define_logs(factor: Factor, mask: Mask, transform: Transform) -> tuple[Ints, Ints]:
    """Return log d of the elements `mask`, as nodes and as functions of the coordinates."""
    x = factor.x[mask]
    logs = concatenate([log(x), log(1.0 - x)] if _is_beta(factor) else [log(x)])
    return logs.refs, transform.substitute_coordinates(logs).refs


def _has_eliminated_shape(state: PlannerState, factor: Factor) -> bool:
    eliminated = state.dag.exclude_nodes(state.dag.variables, state.chain_variables)
    return bool(_mark_shape_ancestors(factor)[eliminated].any())


def _select_factors(state: PlannerState, variables: Ints) -> Iterator[tuple[Factor, Ints]]:
    """Yield each factor whose shapes the chain holds, and the chain variables but `variables`."""
    dag = state.dag
    if len(variables) < len(state.chain_variables):
        for factor in filter(_has_unknown_shape, state.latent.factors):
            if not _has_eliminated_shape(state, factor):
                yield factor, dag.exclude_nodes(state.chain_variables, variables)


def _mark_shape_ancestors(factor: Factor) -> Mask:
    return factor.x.dag.mark_ancestors(
        np.concatenate([x.refs.ravel() for x in _get_shapes(factor)])
    )


def _list_bounds(factor: Factor, shapes: Sequence[Expr]) -> list[tuple[Expr, Expr, Expr]]:
    """Return for each bound the distance d, the indicator that d has not rounded, and s."""
    x = factor.x
    # At 0, d₀ is `MIN_POSITIVE_DRAW` for an exact draw, and `MIN_DISTANCE` for a transform.
    is_exact = less(equal(x, MIN_POSITIVE_DRAW) + MIN_DISTANCE, x)
    bounds = [(x, is_exact, shapes[0])]
    if _is_beta(factor):
        bounds.append((1.0 - x, less(x, MAX_PROBABILITY_DRAW), shapes[1]))
    return bounds


def _build_log_shapes(factor: Factor, shapes: Sequence[Expr]) -> Expr:
    """Return log s for each element whose draw has rounded to a bound, and otherwise 0."""
    bounds = _list_bounds(factor, shapes)
    return reduce(add, [(1.0 - is_exact) * build_rounded_log(s) for _, is_exact, s in bounds])
