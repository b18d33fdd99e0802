"""Joint updates of binary indicators z and the normal coefficients θ that they switch.

An indicator removes its coefficients from the likelihood (Kuo and Mallick 1998; Dellaportas,
Forster and Ntzoufras 2002), or changes their prior N(μ, 1/τ) (George and McCulloch 1993). Let the
effects e be θ with the removed coefficients set to 0. A surrogate π̃ of the posterior π replaces the
log likelihood by hᵀe − c·eᵀHe/2. Warm-up learns H. Each iteration computes h and c from two
gradients at fixed points, so that they follow the other variables, such as a residual precision.

Under π̃, the included coefficients are normal with precision LLᵀ = cH + diag(τ). With
w = L⁻¹(h + τμ) they are L⁻ᵀ(w + r) for r ~ N(0, I), and
    log π̃(z) = log p(z) + Σⱼ (log τⱼ − τⱼμⱼ² + wⱼ²)/2 − log Lⱼⱼ + constant.
To flip an indicator, or to swap two correlated ones, their coefficients are ordered last. The new z
is proposed by π̃(z), their elements of r are drawn again, and the other elements are kept. That is
reversible for π̃, so it is accepted with probability min(1, exp(D' − D)), where D = log π − log π̃
(the surrogate transition of Liu 2001, Monte Carlo Strategies in Scientific Computing).

The included coefficients then get an elliptical slice update about a t distribution (Nishihara,
Murray and Adams 2014), and the removed ones a proposal from their priors.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, Mask, cast_to_floats, offset_pointer
from jagslite.jit.random_streams import ADAPTING, STATE, derive_rng
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal
from jagslite.mcmc.adaptation.likelihood_expansion import (
    NO_PARTNER,
    Expansion,
    ExpansionAdaptation,
    ExpansionWarmup,
)
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState
from jagslite.mcmc.spike_slab_state import draw_flip
from jagslite.numerics.cholesky_updates import append_row, delete_row, solve_transposed
from jagslite.numerics.vector_operations import add_scaled, dot

_DEGREES_OF_FREEDOM = 10.0
_MAX_SHRINK_COUNT = 100
_MIN_CURVATURE_FACTOR = 1e-3  # c, where the likelihood is not concave between the two points


class Switches(NamedTuple):
    """The constants of the model. A case is 0 or 1: an indicator's value above its lower bound."""

    size: int  # the number of coefficients
    indicator_count: int
    owners: Ints  # the indicator of each coefficient, or -1
    lower_bounds: Floats  # of the indicators
    is_included: Mask  # (coefficient, case)


class _Priors(NamedTuple):
    routine: Ints  # computes the rest
    mean: Floats  # (coefficient, case)
    precision: Floats
    log_probability: Floats  # (indicator, case)


class _Workspace(NamedTuple):
    position: Floats  # θ and z; the inputs of the density hold a proposal, or else a copy
    shift: Floats  # h
    curvature_factor: Floats  # c
    effects: Floats
    # One for each included coefficient, in the order of L.
    order: Ints
    factor: Floats  # L
    solution: Floats  # w
    residuals: Floats  # r
    noise: Floats
    values: Floats


class _Sampler(NamedTuple):
    density: DensityFunction  # log π without the priors of θ, with the inputs θ and z
    switches: Switches
    priors: _Priors
    expansion: Expansion
    workspace: _Workspace


class SwitchedCoefficientsKernel(NamedTuple):
    density: DensityProgram
    likelihood: DensityProgram  # of e
    priors: Program  # μ, τ and log p(z), given the other variables and any auxiliary draws
    switches: Switches
    rng_stream_id: int

    def init_state(self, context: KernelContext) -> KernelState:
        size, count, owners, _, _ = self.switches
        registers = context.get_registers(self.priors)
        priors = _Priors(registers.prologue, *np.split(registers.outputs, [2 * size, 4 * size]))

        def get_slab() -> tuple[Floats, Floats]:
            registers.run(registers.prologue)
            precision = np.where(self.switches.is_included.ravel(), priors.precision, np.inf)
            indices = 2 * np.arange(size) + precision.reshape(size, 2).argmin(axis=1)
            return priors.mean[indices], priors.precision[indices]

        likelihood = context.get_registers(self.likelihood.program)
        adaptation = ExpansionAdaptation(likelihood, get_slab, owners, count)
        workspace = _Workspace(
            np.zeros(size + count),
            np.zeros(size),
            np.ones(1),
            np.zeros(size),
            np.zeros(size, np.int64),
            np.zeros((size, size)),
            *np.zeros((4, size)),
        )
        expansion, warmup = adaptation.expansion, adaptation.warmup
        sampler = _Sampler(self.density.bind(context), self.switches, priors, expansion, workspace)
        step = _step_switched_coefficients.bind(
            sampler, self.likelihood.bind(context), warmup, self.rng_stream_id
        )
        return KernelState([step], parameters=expansion, warmup=warmup, adaptation=adaptation)


@native_function
def _step_switched_coefficients(
    sampler: _Sampler, likelihood: DensityFunction, warmup: ExpansionWarmup, rng_stream_id: int
) -> int:
    density, switches, workspace = sampler.density, sampler.switches, sampler.workspace
    rng, size = derive_rng(density.context, rng_stream_id), switches.size
    run_routine(sampler.priors.routine)
    _update_surrogate(likelihood, sampler.expansion, workspace)
    load_position(density, workspace.position)
    count = 0
    for j in range(size):
        if switches.is_included[_get_case_index(sampler, j)]:
            _append_coefficient(sampler, j, count)
            count += 1
    discrepancy = _compute_discrepancy(sampler)
    for move in range(2 * switches.indicator_count):
        k = move >> 1
        partner = sampler.expansion.partners[k] if move & 1 else k
        if partner == k or (
            partner != NO_PARTNER and _get_case(sampler, k) != _get_case(sampler, partner)
        ):
            count, discrepancy = _flip_indicators(sampler, k, partner, count, discrepancy, rng)
    if count:
        discrepancy = _slice_ellipse(sampler, count, discrepancy, rng)
    if count < size:
        for j in range(size):
            _draw_if_removed(sampler, j, rng)
        _accept_or_restore(sampler, discrepancy, rng)
    state = cast_to_floats(density.context[STATE])
    for i in range(density.size):
        state[density.state_indices[i]] = workspace.position[i]
    if density.context[ADAPTING]:
        warmup.draw_count[0] += 1
        for a in range(count):
            warmup.effect_sums[workspace.order[a]] += workspace.position[workspace.order[a]]
    return 0


@jit_helper
def _update_surrogate(
    likelihood: DensityFunction, expansion: Expansion, workspace: _Workspace
) -> None:
    """Match the gradient at e₀, and the curvature between e₀ and e₀ + δ."""
    size, shift, delta = likelihood.size, workspace.shift, workspace.noise
    run_routine(likelihood.prologue)
    copy_values(expansion.center, likelihood.inputs, size)
    run_routine(likelihood.differentiate)
    copy_values(likelihood.gradient, shift, size)
    for j in range(size):
        delta[j] = expansion.steps[j] / math.sqrt(size)
        likelihood.inputs[j] += delta[j]
    run_routine(likelihood.differentiate)
    expected = 0.0
    for j in range(size):
        expected += delta[j] * dot(offset_pointer(expansion.hessian, j * size), delta, size)
    c = (dot(shift, delta, size) - dot(likelihood.gradient, delta, size)) / expected
    c = workspace.curvature_factor[0] = max(c, _MIN_CURVATURE_FACTOR) if math.isfinite(c) else 1.0
    for j in range(size):
        shift[j] = shift[j] if math.isfinite(shift[j]) else 0.0
        shift[j] += c * dot(offset_pointer(expansion.hessian, j * size), expansion.center, size)


@jit_helper(forceinline=True)
def _get_case(sampler: _Sampler, k: int) -> int:
    return int(sampler.density.inputs[sampler.switches.size + k] - sampler.switches.lower_bounds[k])


@jit_helper(forceinline=True)
def _get_case_index(sampler: _Sampler, j: int) -> int:
    """Return the index of coefficient `j` in the tables by coefficient and case."""
    owner = sampler.switches.owners[j]
    return 2 * j + (_get_case(sampler, owner) if owner >= 0 else 0)


@jit_helper
def _append_coefficient(sampler: _Sampler, j: int, count: int) -> float:
    """Extend L and w by coefficient `j`, and return its term of log π̃(z)."""
    workspace, size, index = sampler.workspace, sampler.switches.size, _get_case_index(sampler, j)
    mean, precision = sampler.priors.mean[index], sampler.priors.precision[index]
    row = offset_pointer(workspace.factor, count * size)
    hessian_row = offset_pointer(sampler.expansion.hessian, j * size)
    workspace.order[count] = j
    for a in range(count + 1):
        row[a] = workspace.curvature_factor[0] * hessian_row[workspace.order[a]]
    row[count] += precision
    append_row(workspace.factor, size, count, precision)
    w = (workspace.shift[j] + precision * mean - dot(row, workspace.solution, count)) / row[count]
    workspace.solution[count] = w
    return float(0.5 * (math.log(precision / row[count] ** 2) - precision * mean * mean + w * w))


@jit_helper
def _append_group(sampler: _Sampler, k: int, partner: int, count: int) -> tuple[int, float]:
    """Append the included coefficients of the indicators. Return the count, and their log π̃(z)."""
    switches, log_probability = sampler.switches, sampler.priors.log_probability
    log_weight = log_probability[2 * k + _get_case(sampler, k)]
    if partner != k:
        log_weight += log_probability[2 * partner + _get_case(sampler, partner)]
    for j in range(switches.size):
        is_member = switches.owners[j] == k or switches.owners[j] == partner
        if is_member and switches.is_included[_get_case_index(sampler, j)]:
            log_weight += _append_coefficient(sampler, j, count)
            count += 1
    return count, log_weight


@jit_helper
def _compute_discrepancy(sampler: _Sampler) -> float:
    """Return D at the inputs of the density."""
    density, switches, workspace = sampler.density, sampler.switches, sampler.workspace
    size, effects, surrogate = switches.size, workspace.effects, 0.0
    for j in range(size):
        effects[j] = density.inputs[j] if switches.is_included[_get_case_index(sampler, j)] else 0.0
    for j in range(size):
        if effects[j] != 0.0:
            product = dot(offset_pointer(sampler.expansion.hessian, j * size), effects, size)
            product *= workspace.curvature_factor[0]
            surrogate += effects[j] * (workspace.shift[j] - 0.5 * product)
    for k in range(switches.indicator_count):
        surrogate += sampler.priors.log_probability[2 * k + _get_case(sampler, k)]
    run_routine(density.body)
    return float(density.outputs[0] - surrogate)


@jit_helper
def _accept_or_restore(
    sampler: _Sampler, discrepancy: float, rng: np.random.Generator
) -> tuple[bool, float]:
    """Accept or reject the inputs of the density. Return which, and D at the new position."""
    density, position = sampler.density, sampler.workspace.position
    proposed = _compute_discrepancy(sampler)
    if discrepancy - rng.standard_exponential() < proposed < math.inf:
        copy_values(density.inputs, position, density.size)
        return True, proposed
    copy_values(position, density.inputs, density.size)
    return False, discrepancy


@jit_helper
def _draw_if_removed(sampler: _Sampler, j: int, rng: np.random.Generator) -> None:
    index = _get_case_index(sampler, j)
    if not sampler.switches.is_included[index]:
        deviation = draw_standard_normal(rng) / math.sqrt(sampler.priors.precision[index])
        sampler.density.inputs[j] = sampler.priors.mean[index] + deviation


@jit_helper
def _compute_residuals(workspace: _Workspace, size: int, count: int) -> None:
    """r ← Lᵀθ − w."""
    for a in range(count):
        workspace.residuals[a] = -workspace.solution[a]
    for a in range(count):
        row = offset_pointer(workspace.factor, a * size)
        add_scaled(workspace.residuals, workspace.position[workspace.order[a]], row, a + 1)


@jit_helper
def _load_coefficients(sampler: _Sampler, count: int) -> None:
    """Set the included inputs of the density to L⁻ᵀ(w + r), with r in `values`."""
    workspace = sampler.workspace
    add_scaled(workspace.values, 1.0, workspace.solution, count)
    solve_transposed(workspace.factor, sampler.switches.size, count, workspace.values)
    for a in range(count):
        sampler.density.inputs[workspace.order[a]] = workspace.values[a]


@jit_helper
def _toggle_inputs(sampler: _Sampler, k: int, partner: int) -> None:
    inputs = offset_pointer(sampler.density.inputs, sampler.switches.size)
    inputs[k] += 1 - 2 * _get_case(sampler, k)
    if partner != k:
        inputs[partner] += 1 - 2 * _get_case(sampler, partner)


@jit_helper
def _flip_indicators(
    sampler: _Sampler,
    k: int,
    partner: int,
    count: int,
    discrepancy: float,
    rng: np.random.Generator,
) -> tuple[int, float]:
    """Flip `k` and `partner`, which may be equal. Return the new count and D."""
    workspace, size, owners = sampler.workspace, sampler.switches.size, sampler.switches.owners
    order, kept_count = workspace.order, count
    for a in range(count - 1, -1, -1):
        if owners[order[a]] == k or owners[order[a]] == partner:
            delete_row(workspace.factor, size, kept_count, a, workspace.solution)
            kept_count -= 1
            for b in range(a, kept_count):
                order[b] = order[b + 1]
    _toggle_inputs(sampler, k, partner)
    _, proposed_weight = _append_group(sampler, k, partner, kept_count)
    _toggle_inputs(sampler, k, partner)
    count, weight = _append_group(sampler, k, partner, kept_count)
    if not draw_flip(False, proposed_weight - weight, rng):
        return count, discrepancy

    _compute_residuals(workspace, size, count)
    _toggle_inputs(sampler, k, partner)
    count, _ = _append_group(sampler, k, partner, kept_count)
    for a in range(count):
        workspace.values[a] = (
            workspace.residuals[a] if a < kept_count else draw_standard_normal(rng)
        )
    _load_coefficients(sampler, count)
    for j in range(size):
        if owners[j] == k or owners[j] == partner:
            _draw_if_removed(sampler, j, rng)
    is_accepted, discrepancy = _accept_or_restore(sampler, discrepancy, rng)
    if not is_accepted:
        count, _ = _append_group(sampler, k, partner, kept_count)
    return count, discrepancy


@jit_helper(forceinline=True)
def _compute_tail_correction(residuals: Floats, count: int) -> float:
    """Return log N(r) − log t(r), up to a constant."""
    squared_norm = dot(residuals, residuals, count)
    log_kernel = math.log1p(squared_norm / _DEGREES_OF_FREEDOM)
    return 0.5 * ((_DEGREES_OF_FREEDOM + count) * log_kernel - squared_norm)


@jit_helper
def _slice_ellipse(
    sampler: _Sampler, count: int, discrepancy: float, rng: np.random.Generator
) -> float:
    """Move r to r·cos α + noise·sin α, and return D there."""
    density, workspace = sampler.density, sampler.workspace
    residuals, noise, values = workspace.residuals, workspace.noise, workspace.values
    _compute_residuals(workspace, sampler.switches.size, count)
    rate = 0.5 * (_DEGREES_OF_FREEDOM + dot(residuals, residuals, count))
    scale = math.sqrt(rate / draw_standard_gamma(rng, 0.5 * (_DEGREES_OF_FREEDOM + count)))
    for a in range(count):
        noise[a] = scale * draw_standard_normal(rng)
    level = discrepancy + _compute_tail_correction(residuals, count) - rng.standard_exponential()
    angle = 2 * math.pi * rng.random()
    low, high = angle - 2 * math.pi, angle
    for _ in range(_MAX_SHRINK_COUNT):
        cosine, sine = math.cos(angle), math.sin(angle)
        for a in range(count):
            values[a] = cosine * residuals[a] + sine * noise[a]
        correction = _compute_tail_correction(values, count)
        _load_coefficients(sampler, count)
        proposed = _compute_discrepancy(sampler)
        if level < proposed + correction < math.inf:
            copy_values(density.inputs, workspace.position, density.size)
            return proposed
        low, high = (angle, high) if angle < 0.0 else (low, angle)
        angle = low + (high - low) * rng.random()
    copy_values(workspace.position, density.inputs, density.size)
    return discrepancy
