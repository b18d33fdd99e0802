"""Partial non-centring of random effects (Papaspiliopoulos, Roberts and Sköld 2003).

Let an effect x have the prior mean μ and precision τ, and a likelihood near exp(gx − hx²/2). Given
μ and τ, it is then near normal with precision τ + h and mean m = (τμ + g)/(τ + h). The coordinate
z = (x − m)·√(τ + h) is near N(0, 1) whatever τ is. With h = 0 this is the non-centred form, and
with a large h the centred one. Any g and h give a valid sampler; warm-up estimates them from the
gradient and the Hessian of the density in z. `bounded_effects` extends z to truncated effects.

If the data read only x − mean(x), or an intercept offsets μ, then x and μ drift together. A large z
would then tie τ to that drift, so the likelihood is expanded in x − μ, and m = μ + g/(τ + h). In
both cases m = μ + (g − h₀μ)/(τ + h), where the anchored curvature h₀ is either h or 0.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite import library
from jagslite.codegen.program import Program, Registers
from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.observed_effects import Observations, find_observations
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate, reciprocal, stack
from jagslite.ir.expression_graph import stack_columns
from jagslite.ir.functions import log_primitive, sqrt, square
from jagslite.ir.refs import ZERO, encode_scalar, factorize_keys, find_unique
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext

_MAX_VECTOR_LENGTH = 32  # of a normal vector, whose Cholesky factor is built symbolically
_FINITE_DIFFERENCE_STEP = 1e-4
_CURVATURE_TOLERANCE = 1e-10  # rounding error for each unit of gradient; a smaller h is unknown
_MAX_EXACT_DIAGONAL_SIZE = 24  # effects, beyond which the Hessian's diagonal is estimated
_MAX_BATCH_COUNT = 12  # of one relation, as in a[k, j] ~ dnorm(0, tau[k]), that are probed apart
_PROBE_COUNT = 4  # of that estimate, for each draw
_FLAT_PRECISION = 1e-12  # keeps τ + h positive where an observation does not depend on x
_MIN_CURVATURE_RATIO = 1e-3  # of h to the mean squared score, below which a density is log-linear
_MAX_MEAN_COORDINATE = 2.5  # |z|, beyond which g and h were estimated too far from the posterior
_MIN_DRIFT_RATIO = 4.0  # of the variance of x to both 1/h and the variance of x − μ
_RATE_VARIANCES = {"dlogis": math.pi**2 / 3, "ddexp": 2.0}  # of each family, at a rate of 1


class RandomEffects(NamedTuple):
    variables: Ints
    x: Expr  # each variable, or the logarithm of a log-normal one
    mean: Expr
    precision: Expr
    low: Floats  # the bounds of x
    high: Floats
    arrays: Ints  # a label that the effects of one relation with one precision share
    # The effects whose mean depends on others of their array, as in a normal vector or a sequence,
    # and any others whose prior cannot be subtracted from the density in z as a normal term.
    coupled_indices: Ints
    coupled_likelihood: Program | None  # their log likelihood, a function of their variables
    observations: Observations | None  # the part of g and h that is known, and not estimated


class _HierarchicalPriors(NamedTuple):
    factors: list[Factor]
    factor_tables: list[Ints]  # for each factor, the x, μ and τ of all its nodes
    # The other fields have a row for each effect among those nodes.
    variables: Ints
    factor_indices: Ints
    batches: Ints  # a label of its precision within its factor
    table: Ints  # x, μ and τ


class _LocalExpansion(NamedTuple):
    """The log likelihood ℓ of each effect at one draw, or with a first axis over several."""

    x: Floats
    mean: Floats
    precision: Floats
    score: Floats  # ℓ′(x)
    curvature: Floats  # −ℓ″(x)
    is_resolved: Mask  # whether `curvature` exceeds its rounding error


def find_random_effects(
    latent: LatentNodes, terms: Terms, chain_variables: Ints, candidates: Ints, block: Ints
) -> RandomEffects | None:
    """Return the `candidates` whose prior precision or noise depends on variables of `block`."""
    dag = latent.dag
    priors = _find_hierarchical_priors(latent, chain_variables, candidates, block)
    factors, variables, table = priors.factors, priors.variables, priors.table
    relations, batches = priors.factor_indices, priors.batches
    observations = find_observations(latent, terms, candidates, variables, table)
    if not (observations or len(variables)):
        return None
    is_coupled = np.array(
        [
            factor.distribution.spec.name in _RATE_VARIANCES or _is_coupled(factor, each)
            for factor, each in zip(factors, priors.factor_tables, strict=True)
        ]
        + [True]
    )
    if observations:
        # Other observed variables are a last relation with τ ≈ 0, so g and h include their prior.
        others, terms = observations.variables[len(table) :], terms.drop(observations.term_indices)
        flat_priors = stack_columns([others, ZERO, encode_scalar(_FLAT_PRECISION)])
        variables, table = observations.variables, np.concatenate([table, flat_priors])
        relations = np.append(relations, np.full(len(others), len(factors)))
        batches = np.append(batches, np.zeros_like(others))
        is_coupled[relations[observations.h.refs != ZERO]] = True
    x, mean, precision = (Expr(dag, column) for column in table.T.copy())
    arrays = factorize_keys(relations * _MAX_BATCH_COUNT + batches)[1]
    bounds = np.array(dag.get_bounds(variables))
    with np.errstate(divide="ignore"):
        np.log(bounds, out=bounds, where=x.refs != variables)
    is_coupled[relations[np.isfinite(bounds).any(axis=0)]] = True
    coupled_indices, likelihood = np.flatnonzero(is_coupled[relations]), None
    if len(coupled_indices):
        elements = variables[coupled_indices]
        # A factor without effects has no τ in z, so its density remains part of the likelihood.
        is_subtracted = is_coupled & (np.bincount(relations, minlength=len(is_coupled)) > 0)
        negated = [
            -f.distribution.log_density(f.x) for f in itertools.compress(factors, is_subtracted)
        ]
        terms = (terms + Terms.from_expressions(dag, negated)).flatten().select_dependent(elements)
        likelihood = Program(terms.build_sum(), elements, gradient=True)
    low, high = bounds
    return RandomEffects(
        variables, x, mean, precision, low, high, arrays, coupled_indices, likelihood, observations
    )


def _find_hierarchical_priors(
    latent: LatentNodes, chain_variables: Ints, candidates: Ints, block: Ints
) -> _HierarchicalPriors:
    """Return the priors of the `candidates` whose precision depends on variables of `block`."""
    factors: list[Factor] = []
    tables, parts = [], [np.zeros((0, 6), np.int64)]
    for factor in latent.select_factors(candidates):
        if factor.elements.size > 1 and (priors := _build_scalar_priors(factor, block)):
            table = stack(priors).refs.reshape(-1, 3)
            batches = _label_batches(table[:, 2])
            parts.append(stack_columns([factor.x.refs.ravel(), len(factors), batches, *table.T]))
            factors.append(factor)
            tables.append(table)
    rows = np.concatenate(parts)
    if factors:
        variables, _, _, x, means, precisions = rows.T.copy()
        is_eliminated = latent.mark_eliminated(chain_variables)
        rows = rows[
            gather_mask(latent.dag.build_mask(candidates), variables)
            & gather_mask(latent.dag.mark_descendants(block), precisions)
            & ~gather_mask(is_eliminated, np.array([x, means, precisions])).any(axis=0)
        ]
    variables, factor_indices, batches = rows[:, :3].T.copy()
    return _HierarchicalPriors(factors, tables, variables, factor_indices, batches, rows[:, 3:])


def _label_batches(precisions: Ints) -> Ints:
    """Return the index of each of a few distinct `precisions`, or zeros if there are many."""
    distinct = find_unique(precisions)
    return distinct.searchsorted(precisions) * (len(distinct) <= _MAX_BATCH_COUNT)


def _is_coupled(factor: Factor, table: Ints) -> bool:
    """Return whether a mean in `table` depends on an effect in it."""
    x, means = factor.x.refs.ravel(), table[:, 1]
    if factor.x.refs.ndim > 1 or (means == means[0]).all():
        return factor.x.refs.ndim > 1
    return bool(gather_mask(factor.x.dag.mark_descendants(x.copy()), means.copy()).any())


def _build_scalar_priors(factor: Factor, block: Ints) -> list[Expr] | None:
    """Return x, μ and τ. Each element of a normal vector is conditioned on the later elements."""
    name, x = factor.distribution.spec.name, factor.x
    if name in ("dnorm", "dt"):
        return [x, *factor.distribution.parameters[:2]]
    if name == "dlnorm":
        return [log_primitive(x), *factor.distribution.parameters]
    if name in _RATE_VARIANCES:
        location, rate = factor.distribution.parameters
        return [x, location, square(rate) / _RATE_VARIANCES[name]]
    size = math.prod(x.shape[1:])
    if name not in ("dmnorm", "dmnorm.vcov", "dmt") or not 1 < size <= _MAX_VECTOR_LENGTH:
        return None
    mean, matrix = factor.distribution.arguments[:2]
    if not x.dag.mark_ancestors(matrix.refs.ravel())[block].any():
        return None
    # With precision LLᵀ, xⱼ has precision Lⱼⱼ² and mean μⱼ − Σᵢ Lᵢⱼ (xᵢ − μᵢ)/Lⱼⱼ over i > j.
    lower = build_cholesky_factor(library.inverse(matrix) if name == "dmnorm.vcov" else matrix)
    diagonal = lower[:, np.arange(size), np.arange(size)]
    below = lower.rearrange(lambda refs: np.where(np.tri(size, k=-1), refs, ZERO).swapaxes(1, 2))
    return [x, mean - below.dot((x - mean)[:, None]) * reciprocal(diagonal), square(diagonal)]


def build_cholesky_factor(x: Expr) -> Expr:
    """Return the lower triangular L with LLᵀ = `x`, for a batch of small matrices."""
    factor = x.wrap_operand(np.zeros(x.shape))
    for j in range(x.shape[1]):
        column = x[:, j:, j] - factor[:, j:].dot(factor[:, j, None])
        factor.refs[:, j:, j] = (column * reciprocal(sqrt(column[:, :1]))).refs
    return factor


class PartialNoncentering:
    """The estimation of g, h and h₀, which a chain keeps in the variables `parameters` (3, effect).

    `indices` selects z among the coordinates of the transform, and `parents` holds the nodes
    besides `parameters` that define z.
    """

    def __init__(self, indices: slice, effects: RandomEffects, parameters: Ints) -> None:
        self.indices, self._effects = indices, effects
        self.parents = np.concatenate([effects.mean.refs, effects.precision.refs])
        known_h = effects.x.wrap_operand(np.zeros(len(effects.variables)))
        if observations := effects.observations:
            self.parents = np.concatenate([self.parents, observations.g.refs, observations.h.refs])
            known_h = observations.h
        self._state_indices = effects.x.dag.get_state_indices(parameters)
        self._has_random_mean = not effects.mean.is_constant
        self._prior_program = Program(
            concatenate([effects.x, effects.mean, effects.precision, known_h])
        )

    def fit_likelihood_approximation(
        self, context: ChainContext, density: Registers, draws: Floats
    ) -> None:
        """Set g, h and h₀ from `draws` of the coordinates. The caller must then recompute z."""
        state, original_state = context.state, context.state.copy()
        expansions = self._expand_at_draws(context, density, draws)
        state[:] = original_state
        g, h, mean = _average_expansions(expansions)
        if self._effects.observations:
            g, h = _replace_log_linear_fits(expansions, g, h)
        anchored_h = h
        if self._has_random_mean and len(draws) > 1:
            # In d = x − μ, gx − hx²/2 has the linear coefficient g − hμ.
            is_drifting = self._mark_drifting(expansions, h)
            g, anchored_h = np.where(is_drifting, g - h * mean, g), np.where(is_drifting, 0.0, h)
        parameters = np.array([g, h, anchored_h])
        is_finite = np.isfinite(parameters).all(axis=0)
        state[self._state_indices] = np.where(is_finite, parameters, state[self._state_indices])

    def _expand_at_draws(
        self, context: ChainContext, density: Registers, draws: Floats
    ) -> _LocalExpansion:
        """Differentiate ℓ at each of `draws`, to which this moves the state of `context`.

        The log density p in z = (x − m)·√P, where P is the total precision, includes the prior of
        x. So ℓ′ = √P·p′ + τ(x − μ) and −ℓ″ = −P·p″ − τ.
        """
        effects, rng = (
            self._effects,
            np.random.default_rng([context.key % 2**63, context.iteration]),
        )
        prior = Registers(self._prior_program, context)
        previous_h = context.state[self._state_indices[1]]
        coupled = effects.coupled_indices
        is_logarithm = (effects.x.refs != effects.variables)[coupled]
        likelihood = effects.coupled_likelihood and Registers(effects.coupled_likelihood, context)
        expansions = []
        for u in draws:
            density.run(density.prologue)
            z_score, z_curvature = _differentiate(
                functools.partial(_compute_gradient, density, u, self.indices),
                _FINITE_DIFFERENCE_STEP,
                _draw_probes(effects.arrays, rng),
            )
            density.run(density.store)
            x, mean, precision, known_h = prior.run(prior.prologue).reshape(4, -1).copy()
            total_precision = precision + previous_h + known_h
            total_precision[total_precision == _FLAT_PRECISION] = 1.0  # no scale is known yet
            score = z_score * np.sqrt(total_precision) + precision * (x - mean)
            curvature = total_precision * z_curvature - precision
            # In z, the curvature of a coupled effect includes the likelihood of the others, by an
            # amount that grows with τ and would restore the funnel. It is differentiated in x.
            if likelihood:
                likelihood.run(likelihood.prologue)
                score[coupled], curvature[coupled] = _differentiate(
                    functools.partial(_compute_score, likelihood, x[coupled], is_logarithm),
                    _FINITE_DIFFERENCE_STEP / np.sqrt(total_precision)[coupled].mean(),
                    _draw_probes(effects.arrays[coupled], rng),
                )
            rounding_error = _CURVATURE_TOLERANCE * total_precision * (1 + np.abs(z_score))
            is_resolved = ~(np.abs(curvature) < rounding_error)
            expansions.append(_LocalExpansion(x, mean, precision, score, curvature, is_resolved))
        return _LocalExpansion._make(map(np.array, zip(*expansions, strict=True)))

    def _mark_drifting(self, expansions: _LocalExpansion, h: Floats) -> Mask:
        """Mark the effects whose array varies far more than both 1/h and x − μ do."""
        x, arrays = expansions.x, self._effects.arrays
        variances, relative_variances = h * np.var([x, x - expansions.mean], axis=1)
        excess = variances - _MIN_DRIFT_RATIO * np.maximum(relative_variances, 1)
        is_drifting = (np.bincount(arrays, excess) > 0)[arrays]
        is_drifting[self._effects.coupled_indices] = False
        return is_drifting

    def is_off_center(self, draws: Floats) -> bool:
        """Return whether `draws` show that g and h were estimated far from the posterior."""
        return bool(np.abs(draws[:, self.indices].mean(axis=0)).max() > _MAX_MEAN_COORDINATE)


def _average_expansions(expansions: _LocalExpansion) -> tuple[Floats, Floats, Floats]:
    """Return g = E ℓ′ + h·E x, h = max(−E ℓ″, 0) and E μ, over the resolved draws."""
    columns = [expansions.curvature, expansions.score, expansions.x, expansions.mean]
    values = np.where(expansions.is_resolved, columns, 0.0)
    h, score, x, mean = values.sum(axis=1) / np.maximum(expansions.is_resolved.sum(axis=0), 1)
    h = np.maximum(h, 0)
    if len(h) > _MAX_EXACT_DIAGONAL_SIZE:
        # The noise of the probes must not give h = 0 to an effect that the data fix, which would
        # tie it to τ.
        h = np.maximum(h, _compute_standard_errors(values[0]))
    return score + h * x, h, mean


def _replace_log_linear_fits(
    expansions: _LocalExpansion, g: Floats, h: Floats
) -> tuple[Floats, Floats]:
    """Return `g` and `h`, with h = E ℓ′² where neither τ nor −ℓ″ limits the scale of x.

    That holds for an observed variable with an exponential prior, whose ℓ′² is its squared rate.
    """
    information = np.square(expansions.score).mean(axis=0)
    is_linear = (expansions.precision[0] == _FLAT_PRECISION) & (
        h < _MIN_CURVATURE_RATIO * information
    )
    linear_g = expansions.score.mean(axis=0) + information * expansions.x.mean(axis=0)
    return np.where(is_linear, linear_g, g), np.where(is_linear, information, h)


def _compute_standard_errors(estimates: Floats) -> Floats:
    return np.asarray(np.std(estimates, axis=0) / math.sqrt(len(estimates)))


def _compute_gradient(
    density: Registers, position: Floats, indices: slice, shift: Floats | float
) -> Floats:
    """Return the gradient in the inputs `indices`, after adding `shift` to them in `position`."""
    density.inputs[:] = position
    density.inputs[indices] += shift
    density.run(density.differentiate)
    return density.gradient[indices].copy()


def _compute_score(
    likelihood: Registers, x: Floats, is_logarithm: Mask, shift: Floats | float
) -> Floats:
    """Return the gradient in x at x + `shift`. The inputs are exp(x) where `is_logarithm`."""
    values = x + shift
    np.exp(values, out=values, where=is_logarithm)
    gradient = _compute_gradient(likelihood, values, slice(None), 0.0)
    return gradient * np.where(is_logarithm, values, 1.0)


def _differentiate(
    compute_gradient: Callable[[Floats | float], Floats], step: float, probes: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient and the negative Hessian's diagonal, given the gradient at any shift.

    The last call of `compute_gradient` has a shift of 0.
    """
    shifted = np.array([compute_gradient(step * probe) for probe in probes])
    gradient = compute_gradient(0.0)
    return gradient, (probes * (gradient - shifted)).sum(axis=0) / step


def _draw_probes(arrays: Ints, rng: np.random.Generator) -> Floats:
    """Return rows v with Σ v∘Hv = diag H: exactly, or in expectation (Hutchinson 1989).

    Each row moves one of `arrays`. Crossed effects share their data, so otherwise the error would
    be as large as h. An effect that wrongly gets h = 0 then holds its scale fixed.
    """
    if len(arrays) <= _MAX_EXACT_DIAGONAL_SIZE:
        return np.eye(len(arrays))
    labels = arrays % _MAX_EXACT_DIAGONAL_SIZE
    masks = labels == np.flatnonzero(np.bincount(labels))[:, None]
    count = max(_PROBE_COUNT // len(masks), 1)
    signs = np.where(rng.random((count, len(arrays))) < 0.5, -1.0, 1.0)
    return np.asarray(signs * masks[:, None] / math.sqrt(count)).reshape(-1, len(arrays))
