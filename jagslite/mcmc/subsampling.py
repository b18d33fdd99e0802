"""Exact Metropolis-Hastings for a regression with many rows, of which it reads few.

This is scalable Metropolis-Hastings (Cornish, Vanetti, Bouchard-Côté, Deligiannidis and Doucet
2019). In whitened coefficients y, row i adds wᵢ·f(ηᵢ + xᵢ·y) to the log density. That is its
quadratic expansion at y = 0, which is summed once as a control variate, plus a remainder with
|rᵢ(y)| ≤ bᵢ‖y‖³ for ‖y‖ ≤ radius. A multivariate t proposal y′ is accepted with probability
    min(1, the Metropolis-Hastings ratio without remainders) · ∏ᵢ min(1, exp(rᵢ(y′) − rᵢ(y))).
The product is the probability of no event in a Poisson process of rate Σᵢ max(0, rᵢ(y) − rᵢ(y′)).
That process is thinned from one of rate Σᵢ bᵢ(‖y‖³ + ‖y′‖³), where Σᵢ bᵢ is O(1/√n) for n rows.

Where the remainders could be large, the ordinary ratio over all rows is used instead. The condition
for that is symmetric in y and y′, so detailed balance holds. The bound bᵢ holds up to the
error of the finite differences that give f′ and f″, about 10⁻⁸·|f|.

A chain starts by accepting a proposal. The coefficient of a rare category has an exponential tail,
and far out in that tail an initial value could reject every proposal.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, call_address, offset_pointer
from jagslite.jit.random_streams import ITERATION, derive_rng
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState
from jagslite.numerics.vector_operations import dot, multiply_cholesky_row, solve_lower_triangular

# The columns of the row table: ηᵢ, wᵢ, f′(ηᵢ), f″(ηᵢ)/2, bᵢ, and from there on xᵢ. The values of a
# row are adjacent, so that reading a random row causes few cache misses.
ETA, WEIGHT, DERIVATIVE, HALF_SECOND_DERIVATIVE, REMAINDER_BOUND, FIRST_COVARIATE = range(6)


class ControlVariate(NamedTuple):
    """The expansion of the rows. The coefficients are center + cholesky_factor·y."""

    function_address: int  # of the compiled operation f
    row_count: int
    rows: Floats
    cumulative_bounds: Floats  # cumulative sums of b
    radius: float
    degrees_of_freedom: float  # of the proposal
    proposal_count: int  # in each iteration
    center: Floats
    cholesky_factor: Floats
    gradient: Floats  # the expansions sum to gradient·y + yᵀ·half_hessian·y
    half_hessian: Floats
    bound_matrix: Floats  # Σᵢ|rᵢ(y)| ≤ ‖y‖·yᵀ·bound_matrix·y
    max_remainder: float  # thinning is used while that bound, summed at y and y′, is at most this
    lower_bounds: Floats  # of the coefficients
    upper_bounds: Floats


class _Workspace(NamedTuple):
    position: Floats
    y: Floats
    proposed_y: Floats
    # One call of the operation f reads two arguments from `operands[2:]` and writes `operands[:2]`.
    operands: Floats
    instruction: Ints  # the count, the offset of the results and the offset of the arguments


class SubsamplingKernel(NamedTuple):
    other_terms: DensityProgram  # all the terms of the density that are not rows
    control_variate: ControlVariate
    rng_stream_id: int

    def init_state(self, context: KernelContext) -> KernelState:
        position, y, proposed_y = allocate_padded_array(3 * self.other_terms.size).reshape(3, -1)
        workspace = _Workspace(
            position,
            y,
            proposed_y,
            operands=allocate_padded_array(4),
            instruction=np.array([2, 0, 2]),
        )
        density = self.other_terms.bind(context)
        step = _step_subsampling.bind(density, self.control_variate, self.rng_stream_id, workspace)
        return KernelState([step])


@native_function
def _step_subsampling(
    density: DensityFunction,
    control_variate: ControlVariate,
    rng_stream_id: int,
    workspace: _Workspace,
) -> int:
    size, rng = density.size, derive_rng(density.context, rng_stream_id)
    y, proposed_y, nu = workspace.y, workspace.proposed_y, control_variate.degrees_of_freedom
    load_position(density, workspace.position)
    for i in range(size):
        y[i] = workspace.position[i] - control_variate.center[i]
    solve_lower_triangular(control_variate.cholesky_factor, y, size)
    current_log_weight = _compute_log_weight(density, control_variate, y)
    is_starting = density.context[ITERATION] == 1
    for _ in range(control_variate.proposal_count):
        scale = math.sqrt(0.5 * nu / draw_standard_gamma(rng, 0.5 * nu))
        for i in range(size):
            proposed_y[i] = scale * draw_standard_normal(rng)
            deviation = multiply_cholesky_row(control_variate.cholesky_factor, proposed_y, size, i)
            density.inputs[i] = control_variate.center[i] + deviation
        log_weight = _compute_log_weight(density, control_variate, proposed_y)
        log_ratio = log_weight - current_log_weight
        if abs(log_weight) < math.inf and (
            is_starting or _draw_acceptance(control_variate, workspace, rng, log_ratio, size)
        ):
            run_routine(density.store)
            copy_values(proposed_y, y, size)
            current_log_weight, is_starting = log_weight, False
    return 0


@jit_helper(forceinline=True)
def compute_log_proposal(squared_norm: float, degrees_of_freedom: float, size: int) -> float:
    """Return the multivariate t log density, up to a constant, where ‖y‖² is `squared_norm`."""
    return -0.5 * (degrees_of_freedom + size) * math.log1p(squared_norm / degrees_of_freedom)


@jit_helper
def _compute_log_weight(
    density: DensityFunction, control_variate: ControlVariate, y: Floats
) -> float:
    """Return log(π/q) without the remainders, at `y`, which the density's inputs must match."""
    size = density.size
    for i in range(size):
        if (
            not control_variate.lower_bounds[i]
            <= density.inputs[i]
            <= control_variate.upper_bounds[i]
        ):
            return -math.inf
    run_routine(density.body)
    expansion = dot(control_variate.gradient, y, size) + _compute_quadratic_form(
        control_variate.half_hessian, y, size
    )
    log_proposal = compute_log_proposal(dot(y, y, size), control_variate.degrees_of_freedom, size)
    return float(density.outputs[0]) + expansion - log_proposal


@jit_helper
def _draw_acceptance(
    control_variate: ControlVariate,
    workspace: _Workspace,
    rng: np.random.Generator,
    log_ratio: float,
    size: int,
) -> bool:
    """Make the accept decision, given the Metropolis-Hastings `log_ratio` without remainders."""
    y, proposed_y = workspace.y, workspace.proposed_y
    norm, proposed_norm = math.sqrt(dot(y, y, size)), math.sqrt(dot(proposed_y, proposed_y, size))
    bound = norm * _compute_quadratic_form(control_variate.bound_matrix, y, size)
    bound += proposed_norm * _compute_quadratic_form(control_variate.bound_matrix, proposed_y, size)
    if not (
        max(norm, proposed_norm) <= control_variate.radius
        and bound <= control_variate.max_remainder
    ):
        for i in range(control_variate.row_count):
            row = offset_pointer(control_variate.rows, i * (FIRST_COVARIATE + size))
            log_ratio -= _compute_remainder_difference(control_variate, workspace, row, size)
        return rng.standard_exponential() > -log_ratio
    if not rng.standard_exponential() > -log_ratio:
        return False
    cubed_norm_sum, total_bound = (
        norm**3 + proposed_norm**3,
        control_variate.cumulative_bounds[control_variate.row_count - 1],
    )
    event_time = rng.standard_exponential()
    while event_time < cubed_norm_sum * total_bound:
        row = _find_row(control_variate, rng.random() * total_bound, size)
        threshold = rng.random() * row[REMAINDER_BOUND] * cubed_norm_sum
        if threshold < _compute_remainder_difference(control_variate, workspace, row, size):
            return False
        event_time += rng.standard_exponential()
    return True


@jit_helper
def _compute_remainder_difference(
    control_variate: ControlVariate, workspace: _Workspace, row: Floats, size: int
) -> float:
    """Return r(y) − r(y′) for `row`."""
    x, operands = offset_pointer(row, FIRST_COVARIATE), workspace.operands
    current, proposed = dot(x, workspace.y, size), dot(x, workspace.proposed_y, size)
    operands[2], operands[3] = row[ETA] + current, row[ETA] + proposed
    call_address(
        control_variate.function_address, (workspace.instruction, operands, workspace.instruction)
    )
    secant = row[DERIVATIVE] + row[HALF_SECOND_DERIVATIVE] * (current + proposed)
    return float(row[WEIGHT] * (operands[0] - operands[1] - (current - proposed) * secant))


@jit_helper(forceinline=True)
def _find_row(control_variate: ControlVariate, value: float, size: int) -> Floats:
    """Return the first row whose cumulative bound exceeds `value`, by binary search."""
    low, high = 0, control_variate.row_count - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (
            (middle + 1, high)
            if control_variate.cumulative_bounds[middle] <= value
            else (low, middle)
        )
    row: Floats = offset_pointer(control_variate.rows, low * (FIRST_COVARIATE + size))
    return row


@jit_helper(forceinline=True)
def _compute_quadratic_form(matrix: Floats, y: Floats, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += y[i] * dot(offset_pointer(matrix, i * size), y, size)
    return total
