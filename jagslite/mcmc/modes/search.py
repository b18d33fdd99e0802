"""The search for modes: optimisation from dispersed starts, and a normal approximation of each.

A mode's mass is the Laplace estimate π(m)·(2π)^(d/2)·|L|, or the importance estimate E[π/q] under
a t distribution q with the same m and L where that is reliable. Density alone decides nothing.
Arrays have the axes (mode, group, coordinate). An unused mode has a log mass of −∞.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.mcmc.modes.config import ModeSearchConfig
from jagslite.mcmc.modes.jump import DEGREES_OF_FREEDOM
from jagslite.mcmc.modes.local_search import Optima, find_optima
from jagslite.mcmc.modes.target import BoundTarget, ModeTarget

_EVALUATIONS_PER_START = 120
_MIN_CURVATURE = 1e-6  # in units of the widths
_MAX_LOG_COORDINATE_WIDTH = 10.0
_SAME_LOG_DENSITY = 1e-3
_DIFFERENCE_STEP = 0.1  # in units of the widths
_MIN_SIZE_FOR_GRADIENT_DIFFERENCES = 24
# Unevenly spaced, so that they do not all fall on the peaks of a periodic density.
_LINE_FRACTIONS = np.array([0.13, 0.31, 0.5, 0.73, 0.89]).reshape(-1, 1, 1, 1)


class Modes(NamedTuple):
    centers: Floats
    cholesky_factors: Floats
    log_densities: Floats  # at the optima
    log_masses: Floats
    log_mass_bounds: Floats  # importance estimates, which rarely exceed the mass by much


def compute_mode_capacity(target: ModeTarget, config: ModeSearchConfig) -> int:
    capacity = config.max_mixture_size // (target.group_count * target.group_size**2)
    return min(max(capacity, 4), config.max_mode_count)


def search_modes(
    bound: BoundTarget, position: Floats | None, rng: np.random.Generator, config: ModeSearchConfig
) -> Modes | None:
    """Return the modes, or None if all starts lead to one. `position` is an additional start."""
    target = bound.target
    cost = target.evaluation_cost + config.evaluation_overhead * target.group_count
    start_count = int(config.initial_cost / (_EVALUATIONS_PER_START * cost))
    limit = max(config.initial_start_count, config.initial_coordinate_count // target.group_size)
    min_count = config.min_start_count + int(
        config.starts_per_group_doubling * math.log2(target.group_count)
    )
    starts = bound.draw_starts(max(min(start_count, limit), min_count))
    starts = _add_pooled_starts(bound, starts, rng, config)
    max_cost = config.max_conditional_cost if target.is_conditional else config.max_cost
    if position is not None:
        starts = np.concatenate([position.reshape(1, *starts.shape[1:]), starts])
    optima, evaluation_count = find_optima(bound, starts)
    if (optima.positions == optima.positions[0]).all() and optima.log_densities.min() > -np.inf:
        return None
    while True:
        indices, is_used, hit_counts = _select_distinct_optima(optima, target, config)
        count, known = len(optima.positions), _take_optima(optima, indices)
        is_used, merged_hit_counts = _merge_connected(bound, known, is_used, hit_counts, config)
        if target.is_discontinuous:  # optimisation stops at any edge, and so rarely repeats
            hit_counts = merged_hit_counts
        is_complete = _is_search_complete(known, is_used, hit_counts, count, target, config)
        affordable_count = int(count * (max_cost / (evaluation_count * cost) - 1))
        new_count = min(count, affordable_count, config.max_start_count - count)
        if is_complete or new_count < config.min_start_count:
            break
        starts = _recombine_starts(bound.draw_starts(new_count), known.positions, is_used, rng)
        # The first start is the best known optimum, at which later ones can stop early.
        new_optima, new_evaluation_count = find_optima(
            bound, np.concatenate([known.positions[:1], starts])
        )
        optima = _extend_optima(optima, new_optima)
        evaluation_count += new_evaluation_count
    if not is_used.any():
        return None
    is_kept = is_used.any(axis=1)
    return _fit_modes(bound, _take_optima(optima, indices[is_kept]), is_used[is_kept], rng, config)


def search_highest_optima(
    bound: BoundTarget, max_deficit: float, rng: np.random.Generator, config: ModeSearchConfig
) -> Optima:
    """Return the separate optima of a single group within `max_deficit` of the highest, in order.

    Starts double in number until enough have reached the highest, or their cost is at its limit.
    Distant starts can all take one path, so further starts around it look for its mirror images.
    """
    cost = bound.target.evaluation_cost + config.evaluation_overhead
    count = config.min_start_count
    starts = _add_pooled_starts(bound, bound.draw_starts(count), rng, config)
    optima, evaluation_count = find_optima(bound, starts)
    while True:
        optima = _sort_optima(optima)
        hit_count = np.count_nonzero(optima.log_densities > optima.log_densities[0] - 1)
        is_affordable = evaluation_count * cost < config.max_conditional_cost
        best, count = optima.positions[:1], 2 * count
        if hit_count >= config.min_hit_count or not is_affordable or count > config.max_start_count:
            break
        starts = _recombine_starts(bound.draw_starts(count), best, np.ones((1, 1), bool), rng)
        new_optima, new_evaluation_count = find_optima(bound, np.concatenate([best, starts]))
        optima = _extend_optima(optima, new_optima)
        evaluation_count += new_evaluation_count
    spreads = np.geomspace(*config.mirror_start_spreads, config.mirror_pair_count)[:, None, None]
    if not is_affordable:  # with many data the widths are small, and the large spreads succeed
        spreads = spreads[-config.min_mirror_pair_count :]
    offsets = spreads * optima.widths[0] * rng.standard_normal((len(spreads), *best.shape[1:]))
    new_optima, _ = find_optima(bound, np.concatenate([best, best + offsets, best - offsets]))
    optima = _sort_optima(_extend_optima(optima, new_optima))
    is_used = optima.log_densities > optima.log_densities[0] - max_deficit
    is_used, _ = _merge_connected(bound, optima, is_used, np.zeros(is_used.shape, int), config)
    return _take_optima(optima, np.flatnonzero(is_used)[:, None])


def _sort_optima(optima: Optima) -> Optima:
    return _take_optima(optima, np.argsort(-optima.log_densities, axis=0, kind="stable"))


def _extend_optima(optima: Optima, new_optima: Optima) -> Optima:
    """Append all of `new_optima` but the first, which is a known one."""
    return Optima(*(np.concatenate([a, b[1:]]) for a, b in zip(optima, new_optima, strict=True)))


def _add_pooled_starts(
    bound: BoundTarget, starts: Floats, rng: np.random.Generator, config: ModeSearchConfig
) -> Floats:
    """Return some of `starts`, after starts at which each component nearly fits all the data.

    From a prior draw, a component that lies far from the data loses its weight and never returns.
    These starts resemble the random allocations from which the EM algorithm is often started.
    """
    if not bound.target.pooled_density:
        return starts
    pooled = bound.bind_density(bound.target.pooled_density)
    for start in starts[: config.max_pooled_search_count]:
        optimum, _ = find_optima(pooled, start[None])
        if np.isfinite(optimum.log_densities).all():
            noise = rng.standard_normal((config.pooled_start_count, *start.shape))
            offsets = config.pooled_start_spread * optimum.widths * noise
            return np.concatenate([optimum.positions + offsets, starts[: len(starts) // 2]])
    return starts


def add_local_mode(
    bound: BoundTarget,
    modes: Modes,
    position: Floats,
    rng: np.random.Generator,
    config: ModeSearchConfig,
) -> tuple[Modes, float]:
    """Return `modes` with the mode that `position` leads to, if it is new and important.

    Also returns the log density at that mode if it is important, and otherwise +∞.
    """
    optima, _ = find_optima(bound, position.reshape(1, 1, -1))
    if not np.isfinite(optima.log_densities).all():
        return modes, math.inf
    new = _fit_modes(bound, optima, np.ones((1, 1), bool), rng, config)
    if not new.log_masses.max() > modes.log_masses.max() + config.important_log_mass:
        return modes, math.inf
    extended = Modes(*map(np.concatenate, zip(modes, new, strict=True)))
    is_used = np.ones(extended.log_masses.shape, bool)
    is_known = _mark_duplicates(extended.centers, extended.cholesky_factors, is_used)[-1, 0]
    return modes if is_known else extended, float(new.log_densities[0, 0])


def _is_search_complete(
    known: Optima,
    is_used: Mask,
    hit_counts: Ints,
    start_count: int,
    target: ModeTarget,
    config: ModeSearchConfig,
) -> bool:
    """An optimum that few starts have reached suggests that there are others like it."""
    log_masses = known.log_densities + np.log(known.widths).sum(axis=2)
    is_important = is_used & (log_masses - log_masses[0] > config.important_log_mass)
    if not is_important[0].all() or hit_counts[is_important].min() < config.min_hit_count:
        return False
    mode_count = is_important.sum(axis=0).max()
    if target.has_mixture and target.group_count == 1:  # labellings of one mode count once
        gaps = np.diff(np.sort(known.log_densities[is_important]))
        mode_count = 1 + np.count_nonzero(gaps > config.relabeling_tolerance)
    return bool(mode_count == 1 or start_count >= config.starts_per_mode * mode_count)


def _merge_connected(
    bound: BoundTarget, known: Optima, is_used: Mask, hit_counts: Ints, config: ModeSearchConfig
) -> tuple[Mask, Ints]:
    """Merge each optimum into the first that no valley separates it from, and add their hits."""
    positions, _, values = known
    is_used, hit_counts = is_used.copy(), hit_counts.copy()
    for k in range(len(positions) - 1):
        is_connected = is_used[k] & is_used[k + 1 :]
        is_connected &= np.abs(values[k + 1 :] - values[k]) < config.max_connected_difference
        rows = k + 1 + np.flatnonzero(is_connected.any(axis=1))
        if len(rows):
            points = positions[k] + _LINE_FRACTIONS * (positions[rows] - positions[k])
            drops = np.minimum(values[k], values[rows]) - bound.evaluate_points(points).min(axis=0)
            is_merged = is_connected[rows - k - 1] & (drops < config.max_connected_drop)
            is_used[rows] &= ~is_merged
            hit_counts[k] += (hit_counts[rows] * is_merged).sum(axis=0)
    return is_used, hit_counts


def _take_optima(optima: Optima, indices: Ints) -> Optima:
    groups = np.arange(indices.shape[1])
    return Optima(*(array[indices, groups] for array in optima))


def _select_distinct_optima(
    optima: Optima, target: ModeTarget, config: ModeSearchConfig
) -> tuple[Ints, Mask, Ints]:
    """Return the starts of the important optima by mass, which are valid, and their hit counts."""
    positions, widths, log_densities = optima
    is_logarithmic = target.is_logarithmic.reshape(widths.shape[1:])
    np.minimum(widths, np.where(is_logarithmic, _MAX_LOG_COORDINATE_WIDTH, np.inf), out=widths)
    log_masses = log_densities + np.log(widths).sum(axis=2)
    margin = config.screening_margin + config.screening_margin_per_coordinate * target.group_size
    log_masses[~(log_masses > log_masses.max(axis=0) - margin)] = -np.inf
    groups = np.arange(target.group_count)
    rows: list[tuple[Ints, Mask, Ints]] = []
    for _ in range(compute_mode_capacity(target, config)):
        best = log_masses.argmax(axis=0)
        is_used = log_masses[best, groups] > -np.inf
        if rows and not is_used.any():
            break
        distances = np.abs(positions - positions[best, groups])
        is_same = (distances <= np.minimum(widths, widths[best, groups])).all(axis=2)
        is_level = np.abs(log_densities - log_densities[best, groups]) < _SAME_LOG_DENSITY
        rows.append((best, is_used, (is_same | is_level).sum(axis=0)))
        log_masses[is_same] = -np.inf
    indices, are_used, hit_counts = map(np.array, zip(*rows, strict=True))
    return indices, are_used, hit_counts


def _recombine_starts(
    starts: Floats, positions: Floats, is_used: Mask, rng: np.random.Generator
) -> Floats:
    """Make a third of `starts` known optima with a few coordinates redrawn or negated."""
    count, (_, group_count, size) = len(starts) // 3, starts.shape
    rows = (rng.random((count, group_count)) ** 2 * is_used.sum(axis=0)).astype(np.int64)
    known = positions[rows, np.arange(group_count)]
    selected = rng.permutation(len(starts))[:count]
    is_changed = rng.random(known.shape) < rng.uniform(1, min(size, 3), (count, 1, 1)) / size
    changed = np.where(rng.random((count, 1, 1)) < 0.25, -known, starts[selected])
    is_changed[np.arange(count), :, rng.integers(size, size=count)] = True
    starts[selected] = np.where(is_changed, changed, known)
    return starts


def _fit_modes(
    bound: BoundTarget,
    optima: Optima,
    is_used: Mask,
    rng: np.random.Generator,
    config: ModeSearchConfig,
) -> Modes:
    centers, size = optima.positions, bound.target.group_size
    factors = _fit_cholesky_factors(bound, optima)
    is_used = is_used & ~_mark_duplicates(centers, factors, is_used)
    is_kept = is_used.any(axis=1)
    centers, factors, is_used = centers[is_kept], factors[is_kept], is_used[is_kept]
    log_densities = optima.log_densities[is_kept]
    log_determinants = np.log(np.diagonal(factors, axis1=2, axis2=3)).sum(axis=2)
    laplace = log_densities + log_determinants + 0.5 * size * math.log(2 * math.pi)

    count, nu = config.importance_draw_count, DEGREES_OF_FREEDOM
    z = rng.standard_normal((count, size)) * np.sqrt(nu / rng.chisquare(nu, (count, 1)))
    log_proposals = (
        math.lgamma((nu + size) / 2)
        - math.lgamma(nu / 2)
        - 0.5 * size * math.log(nu * math.pi)
        - 0.5 * (nu + size) * np.log1p(np.square(z).sum(axis=1) / nu)
    )
    points = centers + np.moveaxis(factors @ z.T, 3, 0)
    log_weights = bound.evaluate_points(points) - log_proposals[:, None, None] + log_determinants
    # Truncation limits the weight of a draw that reaches another mode (Ionides 2008).
    log_weights = np.minimum(log_weights, np.sort(log_weights, axis=0)[-count // 16])
    largest = log_weights.max(axis=0)
    weights = np.nan_to_num(np.exp(log_weights - largest))
    importance = largest + np.log(weights.mean(axis=0))
    is_reliable = weights.sum(axis=0) ** 2 > 0.2 * count * np.square(weights).sum(axis=0)
    log_masses = np.where(is_used, np.where(is_reliable, importance, laplace), -np.inf)
    return Modes(
        centers, factors, log_densities, log_masses, np.where(is_used, importance, -np.inf)
    )


def _fit_cholesky_factors(bound: BoundTarget, optima: Optima) -> Floats:
    """Return L with (LLᵀ)⁻¹ equal to the negative Hessian, from second differences.

    Those are then repeated along the principal axes, at their standard deviations. This corrects
    the width of a flat or curved ridge, and of an optimum on a boundary.
    """
    centers, widths, log_densities = optima
    size = centers.shape[2]
    uses_gradient = bound.target.has_gradient and size >= _MIN_SIZE_FOR_GRADIENT_DIFFERENCES
    precisions = (_difference_gradients if uses_gradient else _difference_values)(bound, optima)
    precisions[~np.isfinite(precisions).all(axis=(2, 3))] = np.eye(size)
    curvatures, vectors = np.linalg.eigh(precisions)
    axes = np.moveaxis(widths[..., None] * vectors, 3, 0)  # (axis, mode, group, coordinate)
    lengths = np.moveaxis(np.maximum(np.abs(curvatures), _MIN_CURVATURE) ** -0.5, 2, 0)
    for _ in range(3):
        offsets = lengths[..., None] * axes
        highest = np.maximum(*(bound.evaluate_points(centers + s * offsets) for s in (1, -1)))
        ratios = np.clip(np.sqrt(0.5 / np.maximum(log_densities - highest, 1e-9)), 0.25, 2.0)
        lengths = lengths * np.nan_to_num(ratios, nan=1.0)
    # With axes A, QR = Aᵀ gives AAᵀ = RᵀR without squaring the condition number.
    upper = np.linalg.qr(np.moveaxis(lengths[..., None] * axes, 0, 2), mode="r")
    signs = np.sign(np.diagonal(upper, axis1=2, axis2=3))
    return np.asarray((upper * signs[..., None]).swapaxes(2, 3))


def _difference_values(bound: BoundTarget, optima: Optima) -> Floats:
    """Return the lower triangle of the negative Hessian, in units of the widths."""
    centers, widths, log_densities = optima
    size = centers.shape[2]
    i, j = np.tril_indices(size)
    directions = _DIFFERENCE_STEP * (np.eye(size)[i] + np.eye(size)[j] * (i != j)[:, None])
    offsets = directions[:, None, None] * widths
    drops = 2 * log_densities - sum(bound.evaluate_points(centers + s * offsets) for s in (1, -1))
    drops = np.moveaxis(drops, 0, 2) / _DIFFERENCE_STEP**2
    diagonal = drops[..., i == j]
    precisions = np.zeros((*centers.shape, size))
    precisions[..., i, j] = np.where(
        i == j, drops, (drops - diagonal[..., i] - diagonal[..., j]) / 2
    )
    return precisions


def _difference_gradients(bound: BoundTarget, optima: Optima) -> Floats:
    """Return the same from 2d gradients, and not from d² + d values."""
    centers, widths = optima.positions[:, :, None], optima.widths[:, :, None]
    offsets = _DIFFERENCE_STEP * np.eye(centers.shape[3]) * widths
    forward, backward = (bound.compute_gradients(centers + s * offsets) for s in (1, -1))
    precisions = (backward - forward) * widths / (2 * _DIFFERENCE_STEP)
    return np.asarray((precisions + precisions.swapaxes(2, 3)) / 2)


def _mark_duplicates(centers: Floats, factors: Floats, is_used: Mask) -> Mask:
    """Mark each mode that is within a standard deviation of an earlier one, under both fits."""
    differences = np.moveaxis(centers[None] - centers[:, None], 1, 3)  # (mode, group, u, other)
    is_near = np.square(np.linalg.solve(factors, differences)).sum(axis=2) < 1
    is_near &= is_near.transpose(2, 1, 0) & is_used.T
    return np.asarray((is_near & np.tri(len(centers), k=-1, dtype=bool)[:, None]).any(axis=2))
