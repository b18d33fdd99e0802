"""Integrating out the activity centres of spatial capture-recapture (Borchers and Efford 2008).

Individual i has a location sᵢ that is uniform on a rectangle, and may have discrete nodes dᵢ, such
as its presence and its sex. For each joint value d of those, its likelihood is exp(cᵢd)·fₘ(sᵢ) for
an integrand m(i, d) of `detection_grid`. Its marginal likelihood is Σd exp(cᵢd)·∫ fₘ. Individuals
with equal data then have one term, as do all those that data augmentation adds (King, McClintock,
Kidney and Borchers 2016). Monitors draw dᵢ in proportion to the summands, and then sᵢ from fₘ.
"""

import itertools
import math

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate, unpack_vector
from jagslite.ir.functions import clip, exp, log_sum_exp, select_element, simplify_logs
from jagslite.ir.refs import NEGATIVE_INFINITY, ZERO, encode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import detection_integrals, random_variates
from jagslite.library.detection_draws import draw_location
from jagslite.mcmc.effect_groups import find_connected_components
from jagslite.planner.analysis.detection_functions import (
    DetectionIntegrands,
    Location,
    build_operands,
    expand_likelihoods,
)
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_ABSENT = -1


@define_rule(
    "integrated out (activity centres)",
    Phase.MARGINALIZE,
    "a uniform location for each of many individuals, with half-normal detection",
)
def integrate_activity_centers(state: PlannerState, config: PlannerConfig) -> PlannerState:
    arrays = [
        factor.x.refs
        for factor in state.latent.factors
        if factor.distribution.spec.name == "dunif"
        and len(factor) >= config.individual_effects.min_location_count
        and all(bound.is_constant for bound in factor.distribution.parameters)
    ]
    if not arrays:
        return state
    variables = np.intersect1d(np.concatenate(arrays), state.unassigned_variables)
    # Effects that are shared, such as the rates of detectors, are fewer than the individuals.
    for length in sorted({len(array) for array in arrays}):
        candidates = np.concatenate([array for array in arrays if len(array) >= length])
        candidates = candidates[np.isin(candidates, variables)]
        pairs = find_connected_components(state.terms, candidates)
        if pairs is not None and pairs.shape[1] == 2:
            result = _integrate_locations(state, candidates[pairs], config)
            if not isinstance(result, Rejection):
                return result
            return state.reject_variables(np.sort(candidates), result.reason)
    return state.reject_variables(variables, "the data do not depend on them in separate pairs")


def _integrate_locations(
    state: PlannerState, pairs: Ints, config: PlannerConfig
) -> PlannerState | Rejection:
    dag, count = state.dag, len(pairs)
    low, high = dag.low[pairs], dag.high[pairs]
    if (low != low[0]).any() or (high != high[0]).any():
        return Rejection("the individuals do not all have the same rectangle")
    if (discrete := _find_discrete_nodes(state, pairs)) is None:
        return Rejection("its data depend on several elements of a discrete array")
    members = np.column_stack([pairs, discrete])
    individuals, slots = np.nonzero(members != _ABSENT)
    variables = members[individuals, slots]
    terms, rows = state.terms.group_by_dependency(variables, individuals)
    if (rows < 0).any():
        return Rejection("some data depend on two individuals")
    bounds = np.array(
        [
            (dag.low[nodes].min(), dag.high[nodes].max())
            for nodes in (column[column != _ABSENT] for column in members.T)
        ]
    )
    if np.prod(bounds[2:, 1] - bounds[2:, 0] + 1) > config.max_summed_value_count:
        return Rejection("the discrete nodes of each individual have too many values")

    first_node = len(dag)
    common = np.append(dag.add_variables(2, low[0], high[0]), dag.add_variables(len(bounds) - 2))
    merged = dag.substitute(terms.build_sum(rows, count).refs, variables, common[slots])
    ranges = [np.arange(first, last + 1) for first, last in bounds[2:]]
    values = np.array(list(itertools.product(*ranges)))
    refs = np.stack([dag.substitute(merged, common[2:], encode_constants(v)) for v in values], 1)
    refs[~_mark_valid_values(state, discrete, values)] = NEGATIVE_INFINITY
    distinct_refs, inverse = np.unique(refs, return_inverse=True)
    location = Location(common[:2], (low[0] + high[0]) / 2, (high[0] - low[0]) / 2)
    integrands = expand_likelihoods(
        simplify_logs(Expr(dag, distinct_refs), first_node),
        location,
        config.individual_effects,
    )
    if integrands is None:
        return Rejection("its likelihood is not that of half-normal detection at fixed points")
    inverse = inverse.reshape(refs.shape)
    integrands = integrands._replace(
        log_coefficients=integrands.log_coefficients[inverse], indices=integrands.indices[inverse]
    )

    is_possible = integrands.log_coefficients.refs != NEGATIVE_INFINITY
    is_localized = (integrands.quadratics.refs != ZERO).any(axis=1)[
        integrands.indices
    ] & is_possible
    if is_localized.any(axis=1).sum() < config.individual_effects.min_detected_count:
        return Rejection("so few individuals were detected that the scale may be near 0")
    if _estimate_relative_cost(state, integrands) > config.individual_effects.max_relative_cost:
        return Rejection("a few individuals with many detections each are faster to sample")

    log_marginals, components, points = _build_marginals(integrands)
    terms = state.terms.drop(state.terms.intersect_mask(dag.mark_descendants(variables)))
    log_area = points.wrap_operand(count * math.log(np.prod(high[0] - low[0])))
    terms = (terms + Terms.from_expressions(dag, [*log_marginals, log_area])).flatten()
    if (is_present := discrete != _ABSENT).any():
        draws = select_element(components.wrap_operand(values.T).pack_vector(), components[:, None])
        reason = "each belongs to one individual, and has few values"
        state = state.eliminate_variables(
            SamplerAssignment(SamplerKind.SUMMED_OUT, np.sort(discrete[is_present]), reason),
            terms,
            [(discrete[is_present], draws.refs[is_present])],
        )
    draws = clip(points * location.half_widths + location.center, low[0], high[0])
    reason = f"by quadrature, with a relative error of about {detection_integrals.TOLERANCE:g}"
    return state.eliminate_variables(
        SamplerAssignment(SamplerKind.INTEGRATED_OUT, np.sort(pairs.ravel()), reason),
        terms,
        [(pairs.ravel(), draws.refs.ravel())],
    )


def _find_discrete_nodes(state: PlannerState, pairs: Ints) -> Ints | None:
    """Return each individual's element of each discrete array that its data depend on.

    A node on which the data of several individuals depend is left to later rules.
    """
    dag, columns = state.dag, []
    terms, rows = state.terms.group_by_dependency(pairs.ravel(), np.arange(pairs.size) // 2)
    variables = state.select_scalars(is_integer=True)
    last, first = (
        dag.propagate_max_label(terms.refs, np.tile(labels, 2), upward=True)[variables]
        for labels in (rows + 1, len(pairs) - rows)
    )
    is_individual = (last > 0) & (last - 1 == len(pairs) - first)
    variables, owners = variables[is_individual], last[is_individual] - 1
    for array in state.latent.split_by_relation(variables):
        rows = owners[np.isin(variables, array)]
        if len(np.unique(rows)) < len(rows):
            return None
        columns.append(np.full(len(pairs), _ABSENT))
        columns[-1][rows] = variables[np.isin(variables, array)]
    return np.array(columns, np.int64).reshape(-1, len(pairs)).T


def _mark_valid_values(state: PlannerState, discrete: Ints, values: Floats) -> np.ndarray:
    """Return a mask (individual, joint value). An absent node takes only the first value."""
    low, high = (
        np.where(discrete == _ABSENT, values[0], bounds[discrete])[:, None]
        for bounds in (state.dag.low, state.dag.high)
    )
    return np.asarray(((low <= values) & (values <= high)).all(axis=2))


def _estimate_relative_cost(state: PlannerState, integrands: DetectionIntegrands) -> float:
    """Return the size of the grid's windows, in arbitrary units, over the model's number of terms.

    Each window grows with the largest number of detections of an individual. That is the ratio of
    the curvatures of its integrand and of a detector, at any values of the parameters.
    """
    dag, variables = state.dag, state.chain_variables
    low, high = dag.get_bounds(variables)
    values = np.clip(1.0, low + 0.5 * (high - low > 1), high - 0.5 * np.minimum(high - low, 1))
    coefficients = concatenate([integrands.quadratics[:, 0], integrands.detector_quadratics[:, 0]])
    curvatures = np.abs(evaluate(coefficients, Expr(dag, variables), values))
    integrand_count = len(integrands.counts)
    detector_curvature = max(curvatures[integrand_count:].max(), np.finfo(float).tiny)
    detection_count = curvatures[:integrand_count].max() / detector_curvature
    term_count = len(integrands.indices) * np.count_nonzero(integrands.counts, axis=1).max()
    return float((detection_count + 2) * len(curvatures) / term_count)


def _build_log_weights(
    integrands: DetectionIntegrands, individuals: Ints
) -> tuple[Expr, Expr, list[Expr]]:
    """Return log(exp(cᵢd)·Iₘ) for `individuals`, their m, and the operands of `draw_location`."""
    log_coefficients = integrands.log_coefficients[individuals]
    is_possible = log_coefficients.refs != NEGATIVE_INFINITY
    used = np.unique(integrands.indices[individuals][is_possible])
    indices = used.searchsorted(integrands.indices[individuals]) * is_possible
    operands = build_operands(integrands, used)
    result = detection_integrals.build_log_means(*operands)
    log_weights = (log_coefficients + unpack_vector(result, len(used))[indices]).refs
    return (
        Expr(result.dag, np.where(is_possible, log_weights, NEGATIVE_INFINITY)),
        result.wrap_operand(indices),
        [result, *operands],
    )


def _build_marginals(integrands: DetectionIntegrands) -> tuple[list[Expr], Expr, Expr]:
    """Return the terms of the marginal density, one-based draws of d, and draws in the square."""
    dag, count = integrands.log_coefficients.dag, len(integrands.indices)
    log_weights, indices, operands = _build_log_weights(integrands, np.arange(count))
    trailer = unpack_vector(operands[0], int(dag.width[operands[0].refs]))
    point_count = trailer[detection_integrals.POINT_COUNT - detection_integrals.TRAILER_LENGTH]
    terms = [log_sum_exp(log_weights), detection_integrals.record_point_count(point_count)]

    # A monitor of the population size then needs no integral of an individual that was detected.
    is_possible = log_weights.refs != NEGATIVE_INFINITY
    components = encode_constants(is_possible.argmax(axis=1) + 1)
    if len(uncertain := np.flatnonzero(is_possible.sum(axis=1) > 1)):
        log_weights = _build_log_weights(integrands, uncertain)[0]
        weights = exp(log_weights - log_sum_exp(log_weights)[:, None]).pack_vector()
        stream_ids = dag.allocate_stream_ids(len(uncertain))
        components[uncertain] = random_variates.categorical(stream_ids, weights).refs
    index = select_element(indices.pack_vector(), Expr(dag, components))
    points = draw_location(dag.allocate_stream_ids(count), index, *operands, shape=(2,))
    return terms, Expr(dag, components), points
