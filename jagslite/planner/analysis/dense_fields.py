"""Normal vectors with a large, unknown covariance matrix, and the terms that depend on them."""

from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    LinearForm,
    Terms,
    collect_linear_form,
    gather_mask,
    multiply_refs,
)
from jagslite.ir.expr import Expr, reciprocal
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import square
from jagslite.ir.refs import ONE, ZERO, find_unique, gather_node_values
from jagslite.jit.pointers import Ints, Mask
from jagslite.library.matrices import MIN_LAPACK_ORDER, inverse, match_scaled_inverse
from jagslite.library.products import split_products
from jagslite.planner.config.dense_fields import DenseFieldConfig


class DenseField(NamedTuple):
    """x ~ N(mean, covariance). Each element of x, a site, is a variable or an observed value."""

    x: Expr
    mean: Expr
    covariance: Expr


class FieldRelation(NamedTuple):
    """The fields that one factor defines."""

    factor: Factor
    covariance: Expr  # a batch, of length 1 if the fields have the same matrix
    inverse_nodes: Ints  # those through which the density as written reads the covariance

    def list_fields(self) -> list[DenseField]:
        x, mean = self.factor.x, self.factor.distribution.arguments[0]
        return [
            DenseField(x[k], mean[k % mean.shape[0]], self.covariance[k % self.covariance.shape[0]])
            for k in range(len(self.factor))
        ]


def find_field_relations(joint: Joint, config: DenseFieldConfig) -> list[FieldRelation]:
    """Return the large `dmnorm` factors whose covariance matrix is dense and unknown."""
    relations = []
    for factor in (*joint.latent, *joint.observed):
        name = factor.distribution.spec.name
        if name not in ("dmnorm", "dmnorm.vcov") or factor.x.shape[-1] < MIN_LAPACK_ORDER:
            continue
        matrix = factor.distribution.arguments[1]
        if (
            len(factor) > config.max_field_count
            or factor.x.refs.ndim != 2
            or not matrix.is_symbolic.any()
        ):
            continue
        if parts := match_scaled_inverse(matrix if name == "dmnorm" else inverse(matrix)):
            covariance = parts.matrix * reciprocal(parts.scale)[:, None, None]
            inverse_nodes = joint.dag.get_operands(parts.log_determinant.refs)
            relations.append(FieldRelation(factor, covariance, inverse_nodes))
        elif matrix.shape[0] == 1 and (
            relation := _match_scaled_constant(factor, matrix[0], config)
        ):
            relations.append(relation)
    return relations


def _match_scaled_constant(
    factor: Factor, precision: Expr, config: DenseFieldConfig
) -> FieldRelation | None:
    """Return the relation, if `precision` is a positive scalar times a dense constant matrix."""
    dag = precision.dag
    if np.mean(precision.refs != ZERO) < config.min_precision_density:
        return None
    weights, scalar, varying = split_products(precision.reshape(-1))
    if varying.size or dag.get_bounds(scalar.refs)[0][0] < 0:
        return None
    constant = inverse(precision.wrap_operand(weights.reshape(1, *precision.shape)))
    if not np.isfinite(constant.values).all():
        return None
    entries = precision.refs[precision.is_symbolic & (precision.refs != scalar.refs)]
    return FieldRelation(factor, constant * reciprocal(scalar), entries)


def can_be_zero(dag: ExpressionGraph, refs: Ints) -> Mask:
    """Return whether each of the non-zero `refs` may equal 0 with positive probability."""
    low, high = dag.get_bounds(refs)
    has_point_mass: Mask = gather_node_values(dag.has_point_mass, refs, 0) != 0
    return has_point_mass & (low <= 0) & (high >= 0)


class TermPartition(NamedTuple):
    """Terms by their form in some variables: −Σ precision·residual²/2, and the other fields.

    A residual or a predictor is an affine function of the variables.
    """

    residuals: Ints
    precisions: Ints
    linear: LinearForm  # each entry's `second` is a variable
    nonlinear: Terms
    predictors: Ints  # the nodes through which `nonlinear` depends on the variables
    independent: Terms
    is_affine: Mask  # over the nodes of the graph

    @property
    def is_normal(self) -> bool:
        return not len(self.nonlinear) and not len(self.linear.row)

    def build_other_terms(self) -> Terms:
        """Return the terms in the variables that are not squared residuals."""
        return self.nonlinear + _convert_to_terms(self.nonlinear.dag, self.linear)


def partition_terms(terms: Terms, variables: Ints, other_refs: Ints) -> TermPartition | None:
    """Partition `terms`, or return None if one of `other_refs` is not affine in `variables`."""
    dag = terms.dag
    active = dag.mark_descendants(variables)
    is_dependent = terms.intersect_mask(active)
    dependent = terms.take(is_dependent)
    rows = np.zeros(len(dependent), np.int64)
    form = collect_linear_form(dag, dependent.assign_rows(rows), 1, active)
    if form is None:
        return None
    roots = np.concatenate([form.first, form.second, other_refs])
    nodes = np.flatnonzero(dag.mark_ancestors(roots)[: len(active)] & active)
    users, operands = dag.list_operands(nodes)
    is_active = gather_mask(active, operands)
    is_sum = dag.code[users] == op.SUM
    is_product = is_active[is_sum].reshape(-1, 2).all(axis=1)
    is_nonlinear = dag.mark_descendants(np.append(users[~is_sum], users[is_sum][::2][is_product]))
    if gather_mask(is_nonlinear, other_refs).any():
        return None
    is_affine = active & ~is_nonlinear[: len(active)]

    is_single = form.first == ONE
    is_square = is_single & (dag.get_codes(form.second) == square.code)
    residuals = dag.get_operands(form.second * is_square)
    is_normal = is_square & gather_mask(is_affine, residuals) & (form.weight < 0)
    is_normal &= (dag.get_bounds(form.factor)[0] >= 0) & ~can_be_zero(dag, form.factor)
    is_linear = is_single & (dag.get_codes(form.second) == op.VARIABLE)
    is_constant = form.second == ONE
    nonlinear = form.take(~(is_normal | is_linear | is_constant))
    sides = np.concatenate([nonlinear.first, nonlinear.second])
    is_used = dag.mark_ancestors(sides[gather_mask(is_nonlinear, sides)])
    inputs = np.concatenate([sides, operands[is_used[users] & is_nonlinear[users]]])
    return TermPartition(
        residuals[is_normal],
        (Expr(dag, form.factor[is_normal]) * (-2.0 * form.weight[is_normal])).refs,
        form.take(is_linear),
        _convert_to_terms(dag, nonlinear),
        find_unique(_remove_scales(dag, inputs[gather_mask(is_affine, inputs)], is_affine)),
        terms.drop(is_dependent) + _convert_to_terms(dag, form.take(is_constant)),
        is_affine,
    )


def _remove_scales(dag: ExpressionGraph, nodes: Ints, is_affine: Mask) -> Ints:
    """Return `nodes`, with each multiple of an affine node, like (x − μ)/σ, replaced by it."""
    nodes = nodes.copy()
    while (is_product := (dag.code[nodes] == op.SUM) & (dag.count_operands(nodes) == 2)).any():
        left, right = (dag.get_operands(nodes[is_product], position) for position in (0, 1))
        nodes[is_product] = np.where(gather_mask(is_affine, right), right, left)
    return nodes


def _convert_to_terms(dag: ExpressionGraph, form: LinearForm) -> Terms:
    left = multiply_refs(dag, form.factor, form.first)
    return Terms(dag, form.weight, left, form.second).flatten()
