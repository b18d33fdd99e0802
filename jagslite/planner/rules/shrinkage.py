"""The rule for a regression with global-local shrinkage priors, such as the horseshoe.

Binary data become normal rows through the auxiliary variables of `augmentation`. A double
exponential prior becomes a normal one with a local scale (Park and Casella 2008), since
    exp(−|z|) = ∫ exp(v/2 − eᵛ/2 − z²e⁻ᵛ/2) dv/√(2π).
"""

import math

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.transform import Transform
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate, get_operand, primitive, reciprocal, stack
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES, NO_NODES
from jagslite.ir.functions import exp, log, sqrt, square
from jagslite.jit import vector_math
from jagslite.jit.pointers import Ints
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.library.formulas import LOG_2PI, absolute
from jagslite.mcmc import shrinkage
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.mcmc.slice import build_slice_kernel
from jagslite.planner.analysis import shrinkage as analysis
from jagslite.planner.analysis.quadratic import match_quadratic
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules import augmentation
from jagslite.planner.rules.sparse_fields import (
    HYPERPARAMETER_LABEL_SUFFIX,
    NORMAL_PRIORS,
    has_only_unassigned_variables,
    select_unbounded_variables,
)
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_COEFFICIENT_PRIORS = NORMAL_PRIORS | {"ddexp"}


@primitive(op.RANDOM)
def _draw_log_mixing_variance(rng: np.random.Generator, z: float) -> float:
    """Draw v given z: e⁻ᵛ is inverse Gaussian (Michael, Schucany and Haas 1976)."""
    c, y = abs(z), draw_standard_normal(rng) ** 2
    root = c + 0.5 * y + math.sqrt(y * (c + 0.25 * y))
    return math.log(root if rng.random() * (root + c) <= root else c * c / root)


@primitive()
def _log_value(x: float) -> float:
    """Return the log of the computed `x`, which no transform replaces by its coordinate."""
    return vector_math.log(x)


@define_rule(
    "Gaussian block, shrinkage",
    Phase.ASSIGN,
    "a coefficient or scale of a regression in which each coefficient has its own prior scale",
)
def assign_shrinkage(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    if not has_only_unassigned_variables(state) or not _may_have_local_scales(state, config):
        return Rejection("there is no regression with a local scale for each of many coefficients")
    dag, variables = state.dag, state.unassigned_variables
    if len(state.select_scalars(is_integer=False)) < len(variables):
        return Rejection("some nodes are discrete, or are part of a simplex or matrix")
    candidates = select_unbounded_variables(state, _COEFFICIENT_PRIORS)
    augmented, mixing = _add_mixing_variances(
        _use_computed_precisions(state, candidates), candidates
    )
    mixture_terms = augmented.terms
    is_logit, is_probit = augmentation.find_binary_terms(augmented.terms)
    if (is_binary := is_logit | is_probit).any():
        trial_count = np.abs(augmented.terms.weight[is_binary]).sum()
        if trial_count > config.gaussian_fields.max_trials_per_row * is_binary.sum():
            return Rejection("each trial needs an auxiliary draw, and there are too many trials")
        if is_probit.sum() > len(candidates):
            return Rejection("with more probit rows than coefficients, NUTS mixes faster")
        augmented = augmentation.add_auxiliary_variables(
            augmented, is_logit, is_probit, completes_squares=True
        )
    x = NO_NODES
    for array in sorted(state.latent.split_by_relation(candidates), key=len, reverse=True):
        if match_quadratic(augmented.terms, union := np.union1d(x, array)):
            x = union
    if len(x) <= config.max_small_block_size:
        return Rejection("the data are not normal or binary, with a linear predictor")
    kernels = _build_kernels(
        augmented, x, mixing, mixture_terms if is_binary.any() else None, config
    )
    if isinstance(kernels, Rejection):
        return kernels
    reason = "they are integrated out while their scales move, and then drawn exactly"
    coefficients = SamplerAssignment(SamplerKind.GAUSSIAN, x, reason, ", shrinkage")
    scales = SamplerAssignment(
        SamplerKind.SLICE,
        dag.exclude_nodes(variables, x),
        "they are the scales of a regression, and move with its coefficients integrated out",
        HYPERPARAMETER_LABEL_SUFFIX,
    )
    # The auxiliary variables are redrawn first, so other rules may use the original terms.
    augmented = augmented.assign_kernels(coefficients, *kernels).assign_kernels(scales)
    return augmented.replace_terms(state.terms)


def _may_have_local_scales(state: PlannerState, config: PlannerConfig) -> bool:
    """Test the names and sizes of the priors: a coefficient array, and a scale array as large."""
    sizes: dict[bool, set[int]] = {False: set(), True: set()}
    for factor in state.latent.factors:
        name = factor.distribution.spec.name
        if (size := factor.x.refs.size) > config.max_small_block_size:
            is_truncated = factor.distribution.lower is not None
            sizes[name in ("dnorm", "ddexp") and not is_truncated].add(size)
            if name == "ddexp":
                sizes[False].add(size)
    return bool(sizes[False] & sizes[True])


def _use_computed_precisions(state: PlannerState, candidates: Ints) -> PlannerState:
    """Return equal terms, in which the normalising constant of a normal prior uses `_log_value`.

    A local variance can underflow, as it does under a gamma prior with a small shape. The constant
    must then match the precision that is computed, or the integral over x would be unbounded.
    """
    factors = state.latent.select_factors(candidates)
    precisions = [
        factor.distribution.parameters[1].broadcast_to(factor.x.shape)
        for factor in factors
        if factor.distribution.spec.name == "dnorm"
    ]
    changes = [0.5 * (_log_value(tau) - log(tau)) for tau in precisions]
    return state.replace_terms((state.terms + Terms.from_expressions(state.dag, changes)).flatten())


def _add_mixing_variances(state: PlannerState, candidates: Ints) -> tuple[PlannerState, Ints]:
    """Return the state in which each term −|z| of one candidate is normal, and the new v."""
    dag, terms = state.dag, state.terms
    is_swapped = dag.get_codes(terms.left) == absolute.code
    left, right = np.where(is_swapped, [terms.right, terms.left], [terms.left, terms.right])
    is_selected = (dag.code[right] == absolute.code) & (terms.weight < 0)
    is_selected &= dag.get_bounds(left)[0] >= 0
    if not (
        is_selected := is_selected & (dag.find_unique_dependencies(candidates, right) >= 0)
    ).any():
        return state, NO_NODES
    rate = Expr(dag, left[is_selected]) * terms.weight[is_selected]
    deviation = get_operand(Expr(dag, right[is_selected]))
    v = Expr(dag, dag.add_variables(int(is_selected.sum())))
    mixture = 0.5 * (v - exp(v) - LOG_2PI) - 0.5 * ((square(rate) * exp(-v)) * square(deviation))
    draws = _draw_log_mixing_variance(dag.allocate_stream_ids(len(v.refs)), rate * deviation)
    state = state.replace_terms(terms.drop(is_selected) + Terms.from_expressions(dag, [mixture]))
    kernel = build_assignment_kernel(v.refs, draws)
    return state.add_auxiliary_variables(v.refs).append_kernels(kernel), v.refs


def _build_kernels(
    state: PlannerState, x: Ints, mixing: Ints, binary_terms: Terms | None, config: PlannerConfig
) -> list[TransitionKernel] | Rejection:
    """`binary_terms` is the density before binary data were made normal, if there are any."""
    dag, terms, max_size = state.dag, state.terms, config.max_small_block_size
    others = dag.exclude_nodes(state.unassigned_variables, x)
    arrays = state.latent.split_by_relation(others)
    groups = [array for array in [*arrays, mixing] if len(array) > max_size]
    local_variables = np.concatenate([NO_NODES, *groups])
    global_variables = dag.exclude_nodes(others, local_variables)
    if not groups or not len(others) or len(global_variables) > max_size:
        return Rejection(f"there are no local scales, or more than {max_size} global nodes")
    is_row = dag.find_unique_dependencies(x, terms.left, terms.right) == MULTIPLE_DEPENDENCIES
    max_sparsity = config.gaussian_fields.max_design_sparsity
    rows = is_row.any() and analysis.match_regression_rows(terms.take(is_row), x, max_sparsity)
    diagonal = rows and analysis.match_diagonal_terms(terms.drop(is_row), x)
    if not rows or not diagonal:
        return Rejection("the coefficients do not share a dense design matrix")
    ones = rows.response.wrap_operand(np.ones(len(rows.response.refs)))
    has_row_weights = bool((rows.precisions.refs != rows.precisions.refs[0]).any())
    weights = sqrt(rows.precisions) if has_row_weights else ones
    noise_precision = (ones if has_row_weights else rows.precisions)[:1]
    per_row = concatenate([noise_precision, rows.response * weights, weights])
    if analysis.depends_on(dag, weights, others) or analysis.depends_on(
        dag, per_row, local_variables
    ):
        return Rejection("the rows have unknown precisions of their own")

    inverse = reciprocal(rows.scales)
    per_column = stack(
        [
            -0.5 * _log_value(square(rows.scales)),
            diagonal.precisions * square(inverse),
            diagonal.linear * inverse,
            rows.scales,
        ]
    ).rearrange(np.transpose)
    columns = analysis.find_local_columns(per_column, diagonal.remainder, local_variables)
    if columns is None:
        return Rejection("a local scale is shared by several coefficients")
    transform = Transform(state.latent, diagonal.remainder, others)
    coordinates = np.arange(len(dag))  # each of `mixing` is its own coordinate
    coordinates[transform.source_variables] = transform.u
    u, v = coordinates[global_variables], coordinates[local_variables]
    remainder = transform.transform_terms(diagonal.remainder)
    term_columns = dag.find_unique_dependencies(v, remainder.left, remainder.right, labels=columns)
    sums = remainder.build_sum(term_columns + 1, len(x) + 1)  # r₀ is first
    per_column = transform.substitute_coordinates(per_column)
    outputs = concatenate(
        [
            per_column[0] + sums[1:],
            per_column[1:].reshape(-1),
            sums[:1],
            transform.substitute_coordinates(per_row),
        ]
    )
    inputs = np.concatenate([u, v])
    limits, stride = config.gaussian_fields, shrinkage.STREAMS_PER_SWEEP
    sweep_count = limits.normal_sweep_count if binary_terms is None else limits.binary_sweep_count
    kernel = shrinkage.ShrinkageKernel(
        transform,
        transform.build_constraining_program(),
        DensityProgram(Program(outputs, inputs), dag.get_state_indices(inputs)),
        rows.design,
        has_row_weights,
        variable_indices=dag.get_state_indices(x),
        local_columns=columns,
        group_sizes=np.array([len(group) for group in groups]),
        stream_ids=dag.allocate_stream_ids(stride * sweep_count)[::stride].astype(np.int64),
    )
    if binary_terms is None or not len(u):
        return [kernel]
    # Auxiliary variables fix the overall size of the predictor, so this move is made without them.
    scaled = np.unique(columns)
    precisions = diagonal.precisions[scaled]
    return [kernel, *_build_noncentered_update(binary_terms, transform, u, x[scaled], precisions)]


def _build_noncentered_update(
    terms: Terms, transform: Transform, u: Ints, x: Ints, precisions: Expr
) -> list[TransitionKernel]:
    """Update the coordinates `u` with z = x·√precisions fixed (Yu and Meng 2011)."""
    dag = terms.dag
    z, roots = Expr(dag, dag.add_variables(len(x))), sqrt(precisions)
    values = z * reciprocal(roots)
    terms = terms.substitute(x, values.refs) + Terms.from_expressions(dag, [-_log_value(roots)])
    terms = transform.transform_terms(terms).select_dependent(u)
    return [
        build_assignment_kernel(z.refs, Expr(dag, x) * roots),
        build_slice_kernel(transform, u, terms, None, 1, sets_position=False),
        build_assignment_kernel(x, values),
    ]
