"""The rule for a sparse normal field that has a constraint or a likelihood that is not normal.

`analysis.latent_gaussian` finds the structure, and `mcmc.sparse_field` has the update.
"""

import numpy as np

from jagslite.codegen import strip_mining
from jagslite.codegen.program import Program
from jagslite.density.constraints import are_inequality_constraints
from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.density.transform import Transform
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES, NO_NODES
from jagslite.ir.refs import find_unique
from jagslite.jit.pointers import Ints
from jagslite.mcmc import sparse_field
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.density_function import DensityProgram
from jagslite.planner.analysis.dense_designs import build_quadratic_likelihood, has_collinear_design
from jagslite.planner.analysis.gaussian_blocks import assemble_system
from jagslite.planner.analysis.laplace_terms import are_laplace_terms, expand_laplace_terms
from jagslite.planner.analysis.latent_gaussian import (
    FieldTerms,
    find_long_sums,
    select_location_variables,
    split_field_terms,
)
from jagslite.planner.analysis.quadratic import expand_monomials, match_quadratic
from jagslite.planner.config import PlannerConfig
from jagslite.planner.config.gaussian_fields import GaussianFieldConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.general_purpose import find_nondifferentiable_variables
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

NORMAL_PRIORS = frozenset({"dnorm", "dmnorm", "dmnorm.vcov", "drw1", "drw2", "dflat"}).union(
    ("car.normal", "car.proper", "mv.car", "dcar_normal")
)
_FIELD_PRIORS = NORMAL_PRIORS | {"car.l1"}  # which is normal given the scales of its differences
HYPERPARAMETER_LABEL_SUFFIX = " and Metropolis"
# An intrinsic field may be identified only by its constraints. Multiplying the diagonal of Q by
# 1 plus this, for the elements of those constraints, makes the approximation proper without them.
_RELATIVE_RIDGE = 1e-7


@define_rule(
    "Gaussian block, Hamiltonian",
    Phase.ASSIGN,
    "a normal node of a long sequence or field, or a coefficient or scale of one",
)
def assign_sparse_field(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    dag, limits, variables = state.dag, config.gaussian_fields, state.unassigned_variables
    if len(variables) < limits.min_field_size:
        return Rejection(f"fewer than {limits.min_field_size} nodes are left")
    if not len(sequences := _find_dependent_variables(state, limits)):
        return Rejection("the normal nodes are not a long sequence or field")
    if not has_only_unassigned_variables(state) or dag.is_integer[variables].any():
        return Rejection("some nodes are discrete, or have another sampler")
    normal = select_unbounded_variables(state, _FIELD_PRIORS)
    too_many = Rejection(f"more than {config.max_small_block_size} nodes lie outside the field")
    if len(variables) - len(normal) > config.max_small_block_size:
        return too_many
    if not len(sequences := np.intersect1d(sequences, normal)):
        return Rejection("the sequence or field is bounded, or has left the chain")
    arrays = state.latent.split_by_relation(normal)
    large = [array for array in arrays if len(array) > config.max_small_block_size]
    field = find_unique(np.concatenate([sequences, *large]))
    terms = _drop_infinite_bounds(state.terms)
    is_constrained = len(terms) < len(state.terms)
    state = state.replace_terms(terms)
    if not (split := split_field_terms(state.terms, field)):
        return Rejection("the normal nodes multiply each other")
    if mixture := expand_laplace_terms(state.terms, split, field):
        state = state.replace_terms(mixture.terms)
        if not (split := split_field_terms(state.terms, field)):
            return Rejection("the normal nodes multiply each other")
    elif are_laplace_terms(split.likelihood).any():
        return Rejection("an absolute value in the density is not that of a double exponential")
    elif not len(split.predictors) and not is_constrained:
        return Rejection("the likelihood is normal, so exact updates are possible")
    locations = select_location_variables(split, field, dag.exclude_nodes(normal, field))
    field = np.sort(np.concatenate([field, locations]))
    hyperparameters = dag.exclude_nodes(variables, field)
    if len(hyperparameters) > config.max_small_block_size:
        return too_many
    split = split_field_terms(state.terms, field) if len(locations) else split
    if not split or len(np.intersect1d(find_nondifferentiable_variables(state, field), field)):
        return Rejection("the density of the field has jumps, bounds or no gradient")
    if not len(split.predictors):  # a program needs an output, and this one gets g = h = 0
        split = split._replace(predictors=field[:1])
    inputs = dag.add_variables(len(split.predictors))
    split = split._replace(likelihood=split.likelihood.substitute(split.predictors, inputs))
    # The approximation would miss the dependence between them, as in a nonlinear state equation.
    if MULTIPLE_DEPENDENCIES in split.likelihood.group_by_dependency(inputs)[1]:
        return Rejection("a term that is not normal depends on several linear predictors")
    kernel = _build_kernel(state, split, inputs, field, hyperparameters, config)
    if kernel is None:
        return Rejection("a factorisation of the field's precision matrix is too costly")
    if mixture:  # whose variables are redrawn before each update, so other rules need not see them
        scale_kernel = build_assignment_kernel(mixture.precisions, mixture.draws)
        indices = dag.get_state_indices(mixture.precisions)
        kernel = kernel._replace(scale_kernel=scale_kernel, scale_indices=indices)
        state = state.replace_terms(terms)
    reason = "they form a sparse field, whose normal approximation guides an exact update"
    state = state.assign_kernels(
        SamplerAssignment(SamplerKind.GAUSSIAN, field, reason, ", Hamiltonian"), kernel
    )
    if not len(hyperparameters):
        return state
    reason = "they are few, and the field moves with them"
    return state.assign_kernels(
        SamplerAssignment(SamplerKind.SLICE, hyperparameters, reason, HYPERPARAMETER_LABEL_SUFFIX)
    )


def has_only_unassigned_variables(state: PlannerState) -> bool:
    """Return whether the chain has no kernel yet, and no auxiliary variable or temperature."""
    return not state.kernels and len(state.chain_variables) == len(state.unassigned_variables)


def select_unbounded_variables(state: PlannerState, priors: frozenset[str]) -> Ints:
    """Return the unbounded unassigned variables whose distribution is named in `priors`."""
    dag, variables = state.dag, state.unassigned_variables
    factors = [f for f in state.latent.factors if f.distribution.spec.name in priors]
    refs = np.concatenate([NO_NODES, *(f.x.refs[f.x.is_symbolic] for f in factors)])
    is_unbounded = np.isinf(dag.low[variables]) & np.isinf(dag.high[variables])
    return variables[dag.build_mask(refs)[variables] & is_unbounded]


def _drop_infinite_bounds(terms: Terms) -> Terms:
    """Drop the constraints x + ∞ ≥ 0, which solving a sum for an unbounded x leaves."""
    indices = np.flatnonzero(are_inequality_constraints(terms))
    slacks = expand_linear_predictor(terms.dag, terms.dag.get_operands(terms.right[indices]))
    return terms.drop(indices[slacks.offsets == np.inf]) if slacks else terms


def _find_dependent_variables(state: PlannerState, limits: GaussianFieldConfig) -> Ints:
    """Return long normal vectors, sequences, and penalised coefficients of a collinear basis.

    Other independent effects are left to NUTS, whose diagonal metric suits them.
    """
    arrays, min_size = [NO_NODES], limits.min_dependent_size
    for factor in state.latent.factors:
        refs, distribution = factor.x.refs, factor.distribution
        if refs.size < min_size or distribution.spec.name not in _FIELD_PRIORS - {"dflat"}:
            continue
        means, variables = distribution.arguments[0].refs, refs[factor.x.is_symbolic]
        if (
            refs[0].size >= min_size
            or (
                (means != means.flat[0]).any()
                and gather_mask(state.dag.mark_descendants(variables), means).any()
            )
            or (
                len(variables) <= limits.max_basis_size
                and not distribution.arguments[-1].is_constant
                and has_collinear_design(state.terms, variables)
            )
        ):
            arrays.append(variables)
    return np.concatenate(arrays)


def _build_kernel(
    state: PlannerState,
    split: FieldTerms,
    inputs: Ints,
    field: Ints,
    others: Ints,
    config: PlannerConfig,
) -> sparse_field.SparseFieldKernel | None:
    """In `split.likelihood`, `inputs` replace the predictors. Return None if it is too costly."""
    dag, limits = state.dag, config.gaussian_fields
    predictors = Expr(dag, split.predictors)
    coefficients = Expr(dag, dag.add_variables(2 * len(split.predictors)).reshape(2, -1))
    g, h = coefficients[0], coefficients[1]

    # Each long sum becomes an auxiliary element of the field, with a constraint that defines it.
    sums = find_long_sums(split, field, limits.min_long_sum_length, limits.max_constraint_count)
    auxiliary = dag.add_variables(len(sums.nodes))
    elements = np.concatenate([field, auxiliary])
    eta = Expr(dag, dag.substitute(predictors.refs, sums.nodes, auxiliary))
    approximation = split.quadratic.substitute(sums.nodes, auxiliary)
    approximation += build_quadratic_likelihood(eta, g, h, elements)
    quadratic = match_quadratic(approximation, elements)
    max_cost = limits.max_factorization_cost_ratio * state.terms.count_operands()
    if not quadratic or np.square(np.bincount(quadratic.linear.row)).sum() > 2 * max_cost:
        return None
    monomials = expand_monomials(dag, quadratic)
    if not monomials or not (system := assemble_system(dag, elements, monomials, max_cost)):
        return None
    pattern, entries = system
    rows = np.concatenate([-sums.coefficients, np.eye(len(auxiliary))], axis=1)[:, pattern.order]
    constrained = np.flatnonzero(rows.any(axis=0))
    diagonal = pattern.find_entries(constrained, constrained)
    entries.refs[diagonal] = (entries[diagonal] * (1.0 + _RELATIVE_RIDGE)).refs

    terms, transform, u = state.terms, None, NO_NODES
    if len(others):
        transform = Transform(state.latent, terms, others)
        terms = transform.transform_terms(terms)
        entries, u = transform.substitute_coordinates(entries), transform.u
    return sparse_field.SparseFieldKernel(
        transform,
        constrain=transform.build_constraining_program() if transform else None,
        density=build_differentiable_density(terms, field),
        entries=DensityProgram(Program(entries, u), dag.get_state_indices(u)),
        pattern=pattern,
        field_indices=np.argsort(pattern.order),
        constraint_rows=np.ascontiguousarray(rows),
        constraint_values=sums.offsets,
        predictors=DensityProgram(Program(predictors), NO_NODES),
        likelihood=build_differentiable_density(split.likelihood, inputs),
        coefficient_indices=dag.get_state_indices(coefficients.refs.ravel()),
        first_stream_id=int(dag.allocate_stream_ids(sparse_field.STREAM_COUNT)[0]),
    )


def build_differentiable_density(terms: Terms, inputs: Ints) -> DensityProgram:
    total, parts = strip_mining.split_into_strips(terms, inputs, None, 1)
    program = Program(total, inputs, gradient=True, parts=parts)
    return DensityProgram(program, terms.dag.get_state_indices(inputs))
