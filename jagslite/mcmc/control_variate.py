"""The Taylor expansion of a regression at its mode, which `subsampling` uses as control variate."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.functions import exp, softplus
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.library.special import log_phi
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.mcmc.subsampling import (
    DERIVATIVE,
    ETA,
    FIRST_COVARIATE,
    HALF_SECOND_DERIVATIVE,
    REMAINDER_BOUND,
    WEIGHT,
    ControlVariate,
    SubsamplingKernel,
    compute_log_proposal,
)
from jagslite.numerics.optimization import ValueAndGradient, maximize_newton

# The largest |f‴| within `radius` of η, by the operation code of f: logit, log and probit links.
THIRD_DERIVATIVE_BOUNDS: dict[int, Callable[[Floats, Floats], Floats]] = {
    softplus.code: lambda eta, radius: np.minimum(0.0963, np.exp(radius - np.abs(eta))),
    exp.code: lambda eta, radius: np.exp(eta + radius),
    log_phi.code: lambda eta, radius: np.full(len(eta), 0.296),
}

_CHUNK_SIZE = 1 << 12  # rows that are processed together, to stay in the cache
# Of the Hessian scaled to a unit diagonal. Beyond it, rounding distorts the mode and whitening.
_MAX_CONDITION_NUMBER = 1e10
_PREDICTOR_STEP = 1e-4  # of finite differences in η
_COEFFICIENT_STEP = 0.01  # of finite differences in θ, in standard deviations
# The fraction of proposals that may need every row. It is estimated from pairs of normal points,
# widened to resemble the t proposal.
_MAX_FULL_PASS_FRACTION, _PAIR_COUNT, _PROPOSAL_SCALE = 0.03, 200, 1.1
_PROPOSAL_COUNT = 3  # in each iteration, if the remainders reject few
# From this many rows, the remainders are measured where their bound is too large: at pairs of
# normal points, and along the axes with the largest bounds, where the posterior is most skewed.
_MIN_MEASURED_ROW_COUNT = 10_000
_MEASURED_PAIR_COUNT, _MIN_ACCEPTANCE_FACTOR = 8, 0.35
_SKEWED_AXIS_COUNT, _SKEW_DISTANCE, _MAX_SKEW_REMAINDER = 4, 4.0, 2.5
# At the first distance, in standard deviations, the log density must be within a tolerance of the
# normal's. At the others its ratio to the proposal may exceed a normal's largest by a tolerance.
_BULK_DISTANCE, _BULK_TOLERANCE = 2.5, 1.0
_TAIL_DISTANCES, _TAIL_TOLERANCE = (6.0, 20.0, 200.0), 2.0


class GlmRows(NamedTuple):
    """The terms Σ weight·f(offset + design·θ) of a log density."""

    function: op.Operation
    weight: Floats
    offset: Floats
    design: Floats
    table: Floats  # of which the three arrays are views; a control variate overwrites it

    @staticmethod
    def allocate(function: op.Operation, row_count: int, size: int) -> "GlmRows":
        """Return uninitialised rows with `size` coefficients."""
        table = np.empty((row_count, FIRST_COVARIATE + size))
        return GlmRows(function, table[:, WEIGHT], table[:, ETA], table[:, FIRST_COVARIATE:], table)

    def take(self, index: slice) -> "GlmRows":
        return GlmRows(self.function, *(array[index] for array in self[1:]))

    def iterate_chunks(self) -> Iterator["GlmRows"]:
        for start in range(0, len(self.table), _CHUNK_SIZE):
            yield self.take(slice(start, start + _CHUNK_SIZE))


def build_subsampling_kernel(
    rows: GlmRows, other_terms: Terms, variables: Ints
) -> TransitionKernel | None:
    """Return the kernel for the coefficients `variables`, with log density `rows + other_terms`.

    Returns None unless the posterior is so nearly normal that few proposals need every row.
    Overwrites `rows`.
    """
    dag = other_terms.dag
    outputs = concatenate([other_terms.build_sum(), Expr(dag, variables)])
    program = Program(outputs, variables, gradient=True, stores=variables)
    registers = Registers(program, ChainContext(np.zeros(len(dag.variables)), 0))
    registers.run(registers.prologue)

    def evaluate_other_terms(theta: Floats) -> tuple[float, Floats]:
        registers.inputs[:] = theta
        return float(registers.run(registers.differentiate)[0]), registers.gradient.copy()

    with blas.limit_to_one_thread():
        control_variate = _fit_control_variate(
            rows, evaluate_other_terms, *dag.get_bounds(variables)
        )
    if control_variate is None:
        return None
    density = DensityProgram(program, dag.get_state_indices(variables))
    return SubsamplingKernel(density, control_variate, int(dag.allocate_stream_ids(1)[0]))


def _fit_control_variate(
    rows: GlmRows, other_terms: ValueAndGradient, lower_bounds: Floats, upper_bounds: Floats
) -> ControlVariate | None:
    try:
        if not (mode := _find_mode(rows, other_terms, np.clip(0.0, lower_bounds, upper_bounds))):
            return None
        center, precision = mode
        scales = np.sqrt(np.abs(precision.diagonal()))
        if not np.linalg.cond(precision / np.outer(scales, scales)) < _MAX_CONDITION_NUMBER:
            return None
        cholesky_factor = np.linalg.cholesky(np.linalg.inv(precision))
    except np.linalg.LinAlgError:
        return None
    control_variate = _expand_rows(rows, center, cholesky_factor, lower_bounds, upper_bounds)
    y = _PROPOSAL_SCALE * np.random.default_rng(0).standard_normal((2, _PAIR_COUNT, len(center)))
    bounds = (np.linalg.norm(y, axis=2) * ((y @ control_variate.bound_matrix) * y).sum(axis=2)).sum(
        axis=0
    )
    if not _is_nearly_normal(control_variate, other_terms):
        return None
    if np.mean(bounds <= control_variate.max_remainder) > 1 - _MAX_FULL_PASS_FRACTION:
        return control_variate
    if len(rows.table) < _MIN_MEASURED_ROW_COUNT:
        return None
    factor, skew_remainder = _measure_remainders(rows, control_variate.bound_matrix)
    if not (factor >= _MIN_ACCEPTANCE_FACTOR and skew_remainder <= _MAX_SKEW_REMAINDER):
        return None
    return control_variate._replace(
        max_remainder=float(bounds.max()), proposal_count=math.ceil(_PROPOSAL_COUNT / factor)
    )


def _measure_remainders(rows: GlmRows, bound_matrix: Floats) -> tuple[float, float]:
    """Return the mean of ∏ᵢ min(1, exp(rᵢ(y′) − rᵢ(y))), and the largest Σᵢ rᵢ on skewed axes.

    `rows` must be expanded already. Σᵢ rᵢ is the log ratio of the posterior to its approximation.
    """
    axes = _SKEW_DISTANCE * np.linalg.eigh(bound_matrix).eigenvectors.T[-_SKEWED_AXIS_COUNT:]
    count = _MEASURED_PAIR_COUNT
    normal_points = np.random.default_rng(0).standard_normal((2 * count, len(bound_matrix)))
    points = np.concatenate([normal_points, axes, -axes])
    rates, axis_sums = np.zeros(count), np.zeros(2 * len(axes))
    for chunk in rows.iterate_chunks():
        eta, first, half_second = chunk.table.T[[ETA, DERIVATIVE, HALF_SECOND_DERIVATIVE]]
        shifts = points @ chunk.design.T
        changes = rows.function.apply(eta + shifts) - rows.function.apply(eta)
        remainders = chunk.weight * (changes - shifts * (first + shifts * half_second))
        rates += np.maximum(remainders[:count] - remainders[count : 2 * count], 0).sum(axis=1)
        axis_sums += remainders[2 * count :].sum(axis=1)
    return float(np.exp(-rates).mean()), float(axis_sums.max())


def _find_mode(
    rows: GlmRows, other_terms: ValueAndGradient, initial_theta: Floats
) -> tuple[Floats, Floats] | None:
    """Return the posterior mode and the negative Hessian there."""

    def expand_density(theta: Floats) -> tuple[float, Callable[[], tuple[Floats, Floats]]]:
        value, other_gradient = other_terms(theta)
        gradient, precision = other_gradient.copy(), np.zeros((len(theta), len(theta)))
        for chunk in rows.iterate_chunks() if math.isfinite(value) else ():
            _, values, first, second = _differentiate_rows(chunk, theta)
            value += float(chunk.weight @ values)
            gradient += (chunk.weight * first) @ chunk.design
            precision -= _compute_gram_matrix(chunk.design, chunk.weight * second)

        def compute_derivatives() -> tuple[Floats, Floats]:
            steps = _COEFFICIENT_STEP / np.sqrt(precision.diagonal())
            gradients = np.array([other_terms(theta + step)[1] for step in np.diag(steps)])
            other_hessian = (gradients - other_gradient) / steps[:, None]
            return gradient, precision - (other_hessian + other_hessian.T) / 2

        return value, compute_derivatives

    return maximize_newton(expand_density, initial_theta)


def _differentiate_rows(rows: GlmRows, theta: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return η, f(η), f′(η) and f″(η) for every row."""
    eta, h = rows.offset + rows.design @ theta, _PREDICTOR_STEP
    below, values, above = rows.function.apply(eta + h * np.array([[-1.0], [0.0], [1.0]]))
    return eta, values, (above - below) / (2 * h), (above - 2 * values + below) / h**2


def _expand_rows(
    rows: GlmRows,
    center: Floats,
    cholesky_factor: Floats,
    lower_bounds: Floats,
    upper_bounds: Floats,
) -> ControlVariate:
    size, table = len(center), rows.table
    radius = 1.2 * size**0.5 + 4.5  # contains nearly every proposal
    gradient, (hessian, bound_matrix) = np.zeros(size), np.zeros((2, size, size))
    bound_third_derivative = THIRD_DERIVATIVE_BOUNDS[rows.function.code]
    for chunk in rows.iterate_chunks():
        eta, _, first, second = _differentiate_rows(chunk, center)
        x, weight = chunk.design @ cholesky_factor, chunk.weight
        norms = np.sqrt(np.einsum("ij,ij->i", x, x))
        # The Taylor remainder is at most cubic·|x·y|³, and |x·y| ≤ ‖x‖‖y‖.
        cubic = np.abs(weight) * bound_third_derivative(eta, norms * radius) / 6
        gradient += (weight * first) @ x
        hessian += _compute_gram_matrix(x, weight * second)
        bound_matrix += _compute_gram_matrix(x, cubic * norms)
        columns = [eta, weight, first, second / 2, cubic * norms**3]
        chunk.table[:, :FIRST_COVARIATE], chunk.design[:] = np.transpose(columns), x
    return ControlVariate(
        function_address=rows.function.address,
        row_count=len(table),
        rows=table,
        cumulative_bounds=np.cumsum(table[:, REMAINDER_BOUND]),
        radius=radius,
        degrees_of_freedom=20.0 + 4 * size,  # enough that most proposals are accepted at any size
        proposal_count=_PROPOSAL_COUNT,
        center=center,
        cholesky_factor=cholesky_factor,
        gradient=gradient,
        half_hessian=hessian / 2,
        bound_matrix=bound_matrix,
        max_remainder=2 + size**0.5,  # beyond which the product of factors rejects too often
        lower_bounds=lower_bounds,
        upper_bounds=upper_bounds,
    )


def _is_nearly_normal(control_variate: ControlVariate, other_terms: ValueAndGradient) -> bool:
    """Return whether the expansion plus `other_terms` is near N(0, I), with covered tails.

    It is tested along the eigenvectors of the rows' Hessian, which include the directions that
    only the prior identifies.
    """
    axes = np.linalg.eigh(control_variate.half_hessian).eigenvectors.T
    central_value = other_terms(control_variate.center)[0]

    def compute_log_densities(distance: float) -> Floats:
        y = distance * np.concatenate([axes, -axes])
        points = control_variate.center + y @ control_variate.cholesky_factor.T
        is_inside = (
            (control_variate.lower_bounds < points) & (points < control_variate.upper_bounds)
        ).all(axis=1)
        values = np.where(is_inside, [other_terms(p)[0] - central_value for p in points], -np.inf)
        return np.asarray(
            values
            + y @ control_variate.gradient
            + ((y @ control_variate.half_hessian) * y).sum(axis=1)
        )

    size, nu = len(axes), control_variate.degrees_of_freedom
    max_normal_log_ratio = -size / 2 - compute_log_proposal(size, nu, size)  # at ‖y‖² = size

    def is_tail_covered(distance: float) -> bool:
        log_ratios = compute_log_densities(distance) - compute_log_proposal(distance**2, nu, size)
        return bool((log_ratios < max_normal_log_ratio + _TAIL_TOLERANCE).all())

    errors = np.abs(compute_log_densities(_BULK_DISTANCE) + _BULK_DISTANCE**2 / 2)
    return bool((errors < _BULK_TOLERANCE).all()) and all(map(is_tail_covered, _TAIL_DISTANCES))


def _compute_gram_matrix(x: Floats, weight: Floats) -> Floats:
    """Return Σ weightᵢ·xᵢxᵢᵀ."""
    return np.asarray((x.T * weight) @ x)
