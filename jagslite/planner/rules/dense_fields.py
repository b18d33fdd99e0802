"""The rule for Gaussian processes. `analysis.dense_posterior` has the formulas.

Under normal data, the fields and their regression coefficients x are integrated out. Under any
other log likelihood ℓ, normal pseudo-data with the log likelihood ℓ̃ replace the data. They give
an integral Z(θ) over x, and a draw x(z, θ) from standard normal noise z. The chain then samples
    π(θ, z) ∝ p(θ)·Z(θ)·N(z; 0, I)·exp(ℓ(x(z, θ)) − ℓ̃(x(z, θ))),
under which (θ, x) has exactly the posterior, and z is nearly independent of θ (Christensen, Roberts
and Sköld 2006). No matrix is factorised again while z moves. ℓ̃ depends on θ, as described in
`analysis.pseudo_observations`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.collinearity import find_shear
from jagslite.density.constraints import mark_nondifferentiable
from jagslite.density.transform import Transform
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import square
from jagslite.jit.pointers import Ints
from jagslite.library import random_variates
from jagslite.library.formulas import LOG_2PI
from jagslite.mcmc import dense_field
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.block import build_block_kernels
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.mcmc.pseudo_data import PseudoDataKernel, PseudoDataVariables
from jagslite.planner.analysis.dense_fields import (
    DenseField,
    TermPartition,
    find_field_relations,
    partition_terms,
)
from jagslite.planner.analysis.dense_posterior import (
    DensePosterior,
    build_observations,
    collect_coefficients,
    find_independent_blocks,
)
from jagslite.planner.analysis.pseudo_observations import (
    PseudoObservations,
    build_pseudo_observations,
)
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules import general_purpose
from jagslite.planner.rules.finite_variables import build_finite_kernels
from jagslite.planner.rules.sparse_fields import (
    HYPERPARAMETER_LABEL_SUFFIX,
    build_differentiable_density,
)
from jagslite.planner.rules.symmetry_moves import build_coordinate_refresh
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

REQUIREMENT = "a long normal vector with an unknown covariance matrix, or a coefficient beside one"
_MIN_PIVOT = 1e-6  # below which the normal equations of the coefficients would lose too many digits
_TOO_DEEP = Rejection("its linear predictors are too large or too deeply nested")


class _FieldModel(NamedTuple):
    """The density without the priors of `fields`, in their deviations v from their means."""

    fields: list[DenseField]
    sites: Ints  # the variables v
    coefficients: Ints
    exact_residuals: Ints  # which are 0 since a site is observed
    partition: TermPartition  # in `sites` and `coefficients`

    @property
    def variables(self) -> Ints:
        return np.concatenate([self.sites, self.coefficients])


@define_rule("Gaussian process", Phase.MARGINALIZE, REQUIREMENT)
def eliminate_dense_fields(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    relations = find_field_relations(state.joint, config.dense_fields)
    if not relations:
        return state
    dag = state.dag
    fields = [field for relation in relations for field in relation.list_fields()]
    if len(fields) > config.dense_fields.max_field_count:
        return Rejection("the model has too many such vectors")
    x, mean = concatenate([f.x for f in fields]), concatenate([f.mean for f in fields])
    unknown = x.refs[x.is_symbolic]
    densities = [-r.factor.distribution.log_density(r.factor.x) for r in relations]
    priors = Terms.from_expressions(dag, densities)
    terms = (state.terms + priors).flatten()
    inverse_nodes = np.concatenate([relation.inverse_nodes for relation in relations])
    eliminated = dag.exclude_nodes(dag.variables, state.unassigned_variables)
    if (
        dag.mark_ancestors(priors.refs)[eliminated].any()
        or dag.mark_ancestors(terms.refs)[inverse_nodes].any()
    ):
        return Rejection("an earlier rule has rewritten its prior")
    is_in_covariance = dag.mark_ancestors(
        np.concatenate([r.covariance.refs.ravel() for r in relations])
    )
    if is_in_covariance[unknown].any() or np.isfinite(dag.get_bounds(unknown)).any():
        return Rejection("a vector is bounded, or enters the covariance of another")

    v = Expr(dag, dag.add_variables(len(x.refs)))
    values = (mean + v).refs[x.is_symbolic]
    exact_residuals = dag.substitute((mean + v - x).refs[~x.is_symbolic], unknown, values)
    scalars = state.select_scalars(is_integer=False)
    candidates = dag.exclude_nodes(scalars[~is_in_covariance[scalars]], unknown)
    terms = terms.substitute(unknown, values)
    partition = partition_terms(terms, v.refs, exact_residuals)
    if partition is None:
        return _TOO_DEEP
    model = _FieldModel(fields, v.refs, NO_NODES, exact_residuals, partition)
    model = _add_coefficients(state, terms, model, candidates, config)
    definitions = [(unknown, values)]
    variables = np.concatenate([unknown, model.coefficients])
    if model.partition.is_normal:
        return _integrate_out(state, model, variables, definitions, config)
    return _reparameterize(state, model, variables, definitions, config)


def _add_coefficients(
    state: PlannerState, terms: Terms, model: _FieldModel, candidates: Ints, config: PlannerConfig
) -> _FieldModel:
    """Add the relations of `candidates` that enter the predictors of the fields linearly."""
    dag, limits, original = state.dag, config.dense_fields, model.partition
    rows = np.concatenate([original.residuals, original.predictors, model.exact_residuals])
    candidates = candidates[np.isinf(dag.get_bounds(candidates)).all(axis=0)]
    candidates = candidates[dag.mark_ancestors(rows)[candidates]]
    arrays = sorted(state.latent.split_by_relation(candidates), key=len)
    for array in arrays[: limits.max_coefficient_relation_count]:
        extended = model._replace(coefficients=np.concatenate([model.coefficients, array]))
        if (count := len(extended.coefficients)) > limits.max_coefficient_count:
            break
        partition = partition_terms(terms, extended.variables, rows)
        if (
            partition
            and partition.is_normal == original.is_normal
            and np.isin(original.residuals, partition.residuals).all()
            and (len(partition.residuals) + len(partition.predictors)) * count**2
            <= limits.max_gram_product_count
            and not mark_nondifferentiable(partition.nonlinear)[array].any()
        ):
            model = extended._replace(partition=partition)
    return model


class _Elimination(NamedTuple):
    posterior: DensePosterior
    coefficients: Ints  # the variables of `posterior`, which are sheared if the design needs it
    definitions: list[tuple[Ints, Ints]]  # of the model's coefficients, in those variables


def _build_posterior(
    model: _FieldModel, residuals: Expr, precisions: Expr, has_gradient: bool, config: PlannerConfig
) -> _Elimination | Rejection:
    dag, coefficients, definitions = residuals.dag, model.coefficients, []
    exact_residuals = Expr(dag, model.exact_residuals)
    squares = [-(precisions * square(residuals)), -square(exact_residuals)]
    residuals = concatenate([residuals, exact_residuals])
    if shear := find_shear(Terms.from_expressions(dag, squares), coefficients, _MIN_PIVOT):
        u = dag.add_variables(len(shear.variables))
        definitions.append((shear.variables, shear.apply(Expr(dag, u)).refs))
        residuals = Expr(dag, dag.substitute(residuals.refs, *definitions[0]))
        coefficients = np.concatenate([dag.exclude_nodes(coefficients, shear.variables), u])
    observations = build_observations(residuals, precisions, model.sites, coefficients)
    if observations is None:
        return _TOO_DEEP
    covariances = [field.covariance for field in model.fields]
    sizes = np.array([matrix.shape[0] for matrix in covariances])
    blocks = find_independent_blocks(observations.loadings, sizes, config.dense_fields)
    if blocks is None:
        return Rejection("the data would have a much larger covariance matrix than the vector")
    posterior = DensePosterior(covariances, observations, blocks, has_gradient)
    return _Elimination(posterior, coefficients, definitions)


def _integrate_out(
    state: PlannerState,
    model: _FieldModel,
    variables: Ints,
    definitions: list[tuple[Ints, Ints]],
    config: PlannerConfig,
) -> PlannerState | Rejection:
    dag, partition = state.dag, model.partition
    remaining_count = len(state.unassigned_variables) - len(variables)
    has_gradient = remaining_count > config.dense_fields.max_gradient_free_count
    residuals, precisions = Expr(dag, partition.residuals), Expr(dag, partition.precisions)
    elimination = _build_posterior(model, residuals, precisions, has_gradient, config)
    if isinstance(elimination, Rejection):
        return elimination

    def draw_noise(count: int) -> Expr:
        return random_variates.normal(
            residuals.wrap_operand(dag.allocate_stream_ids(count)), 0.0, 1.0
        )

    terms = partition.independent + elimination.posterior.build_log_integral()
    if not len(variables):
        return state.replace_terms(terms)
    draws = concatenate(elimination.posterior.build_draw(draw_noise)).refs
    nodes = np.concatenate([model.sites, elimination.coefficients])
    definitions = [*definitions, *elimination.definitions, (nodes, draws)]
    reason = (
        "they are a Gaussian process and its coefficients under normal data, so are drawn exactly"
    )
    state = state.eliminate_variables(
        SamplerAssignment(SamplerKind.GAUSSIAN, variables, reason, ", integrated out"),
        terms,
        [(variables, _expand_definitions(dag, variables, definitions))],
    )
    remaining = state.select_scalars(is_integer=False)
    if has_gradient or len(remaining) < remaining_count:
        return state
    return _assign_hyperparameters(state, remaining, config)


def _reparameterize(
    state: PlannerState,
    model: _FieldModel,
    variables: Ints,
    definitions: list[tuple[Ints, Ints]],
    config: PlannerConfig,
) -> PlannerState | Rejection:
    dag, partition = state.dag, model.partition
    if mark_nondifferentiable(partition.nonlinear)[model.sites].any() or not len(
        partition.predictors
    ):
        return Rejection("the likelihood of the vector is not smooth")
    eta, covariances = Expr(dag, partition.predictors), [f.covariance for f in model.fields]
    pseudo_data = build_pseudo_observations(eta, model.sites, covariances, config.dense_fields)
    if pseudo_data is None:
        return _TOO_DEEP
    elimination = _build_posterior(
        model,
        concatenate([Expr(dag, partition.residuals), pseudo_data.residuals]),
        concatenate([Expr(dag, partition.precisions), pseudo_data.precisions]),
        False,
        config,
    )
    if isinstance(elimination, Rejection):
        return elimination
    # The pseudo-data's terms are added back below, where rounding errors would create false modes.
    error_bound = Terms.from_expressions(dag, [-elimination.posterior.build_error_bound()])
    log_integral = elimination.posterior.build_log_integral() + error_bound
    others = dag.exclude_nodes(state.unassigned_variables, variables)
    hyperparameters = others[mark_nondifferentiable(log_integral)[others]]
    hyperparameters = np.union1d(
        hyperparameters, state.latent.find_jointly_constrained(hyperparameters)
    )
    if len(hyperparameters) > config.max_small_block_size:
        return Rejection("too many nodes enter the covariance matrix")

    noise_parts = []

    def create_noise(count: int) -> Expr:
        noise_parts.append(dag.add_variables(count))
        return Expr(dag, noise_parts[-1])

    draws = concatenate(elimination.posterior.build_draw(create_noise)).refs
    z, nodes = np.concatenate(noise_parts), np.concatenate([model.sites, elimination.coefficients])
    definitions = [*definitions, *elimination.definitions, (nodes, draws)]
    surrogate = 0.5 * (pseudo_data.precisions * square(pseudo_data.residuals))
    correction = partition.build_other_terms() + Terms.from_expressions(dag, [surrogate])
    noise_prior = Terms.from_expressions(dag, [-0.5 * square(Expr(dag, z)) - 0.5 * LOG_2PI])
    terms = partition.independent + log_integral + noise_prior
    terms += correction.substitute(*map(np.concatenate, zip(*definitions, strict=True)))
    predictors = Expr(dag, _expand_definitions(dag, pseudo_data.predictors.refs, definitions))
    kernel = _build_pseudo_data_kernel(model, pseudo_data, Program(predictors, z), terms)
    if kernel is None:
        return _TOO_DEEP
    reason = "they are a Gaussian process and its coefficients, moved in standardised coordinates"
    state = state.eliminate_variables(
        SamplerAssignment(SamplerKind.GAUSSIAN, variables, reason, ", whitened"),
        terms,
        [(variables, _expand_definitions(dag, variables, definitions))],
    )
    auxiliary = np.concatenate([*map(np.ravel, pseudo_data.variables), z])
    state = state.add_auxiliary_variables(auxiliary).append_kernels(kernel)
    return _assign_kernels(state, z, hyperparameters, config)


def _assign_kernels(
    state: PlannerState, z: Ints, hyperparameters: Ints, config: PlannerConfig
) -> PlannerState:
    """Update `z` with the `hyperparameters`, and by NUTS with all that needs no factorisation."""
    dag = state.dag
    smooth = general_purpose.select_differentiable_variables(state, state.unassigned_variables)
    has_nuts = len(smooth) > 0 or not len(hyperparameters)
    if has_nuts:
        reason = "their density is smooth"
        state = general_purpose.assign_nuts_block(state, np.concatenate([smooth, z]), reason)
        *earlier, latest = state.assignments
        latest_rows = [replace(latest, variables=smooth)] if len(smooth) else []
        state = replace(state, assignments=(*earlier, *latest_rows))
    if not len(hyperparameters):
        return state
    transform = Transform(state.latent, state.terms, hyperparameters, orthogonalize=True)
    terms = transform.transform_terms(state.terms.select_dependent(np.append(hyperparameters, z)))
    kernels: list[TransitionKernel] = [
        dense_field.DenseFieldKernel(
            transform,
            transform.build_constraining_program(),
            build_differentiable_density(terms, z),
            int(dag.allocate_stream_ids(dense_field.STREAM_COUNT)[0]),
        ),
        *build_finite_kernels(state, transform, config),
    ]
    if has_nuts:
        kernels.append(AssignmentKernel(build_coordinate_refresh(state, z), False))
    reason = "they are few, and the Gaussian process moves with them"
    return state.assign_kernels(
        SamplerAssignment(SamplerKind.SLICE, hyperparameters, reason, HYPERPARAMETER_LABEL_SUFFIX),
        *kernels,
    )


def _assign_hyperparameters(
    state: PlannerState, variables: Ints, config: PlannerConfig
) -> PlannerState:
    """Assign slice sampling and fitted proposals to the few `variables` of the matrices."""
    if not len(variables):
        return state
    transform = Transform(state.latent, state.terms, variables, orthogonalize=True)
    arrays = state.latent.split_by_relation(variables)
    others = state.dag.exclude_nodes(state.chain_variables, variables)
    kernels = build_block_kernels(transform, arrays, others, False, config.dense_fields.adaptation)
    reason = "they are few, and a gradient would need the inverse of a large matrix"
    return state.assign_kernels(
        SamplerAssignment(SamplerKind.BLOCK_SLICE, variables, reason),
        *kernels,
        *build_finite_kernels(state, transform, config),
    )


def _build_pseudo_data_kernel(
    model: _FieldModel, pseudo_data: PseudoObservations, predictors: Program, terms: Terms
) -> PseudoDataKernel | None:
    dag, partition, variables = terms.dag, model.partition, model.variables
    jacobian = collect_coefficients(Expr(dag, partition.predictors), variables)
    if jacobian is None:
        return None
    jacobian = jacobian.take(jacobian.columns < len(variables))
    order = np.argsort(variables)
    columns = order[variables.searchsorted(partition.linear.second, sorter=order)]
    linear = partition.linear.sum_coefficients(dag, columns, len(variables))
    eta = dag.add_variables(len(partition.predictors))
    likelihood = partition.nonlinear.substitute(partition.predictors, eta)
    return PseudoDataKernel(
        PseudoDataVariables(*map(dag.get_state_indices, pseudo_data.variables)),
        Program(pseudo_data.log_deviations),
        predictors,
        Program(likelihood.build_sum(), eta, gradient=True),
        Program(concatenate([Expr(dag, jacobian.values), linear])),
        (jacobian.rows, jacobian.columns),
        Program(terms.build_sum()),
    )


def _expand_definitions(
    dag: ExpressionGraph, refs: Ints, definitions: list[tuple[Ints, Ints]]
) -> Ints:
    return dag.substitute(refs, *map(np.concatenate, zip(*definitions, strict=True)))
