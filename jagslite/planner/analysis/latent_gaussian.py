"""The structure of a latent Gaussian model: a density that is quadratic in a field x, plus a
function of linear predictors of x. Coefficients may depend on any variable outside the field.
"""

from typing import NamedTuple

import numpy as np

from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    LinearForm,
    Terms,
    build_single_ref_rows,
    collect_linear_form,
    gather_mask,
    multiply_refs,
)
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import square
from jagslite.ir.refs import ONE, find_unique
from jagslite.jit.pointers import Floats, Ints, Mask


class FieldTerms(NamedTuple):
    """The terms that depend on a field."""

    quadratic: Terms
    likelihood: Terms  # the others, which depend on the field only through `predictors`
    predictors: Ints  # nodes that are affine in the field
    affine_nodes: Ints  # the predictors, and the operands of the quadratic terms
    factors: Ints  # the coefficients of the quadratic terms


class LongSums(NamedTuple):
    """Nodes that equal `coefficients @ field + offsets`."""

    nodes: Ints
    coefficients: Floats
    offsets: Floats


def split_field_terms(terms: Terms, field: Ints) -> FieldTerms | None:
    """Return None if two elements of `field` multiply each other inside a nonlinear function."""
    dag = terms.dag
    active = dag.mark_descendants(field)
    terms = terms.take(terms.intersect_mask(active))
    form = collect_linear_form(dag, terms.assign_rows(np.zeros(len(terms), np.int64)), 1, active)
    if form is None:
        return None
    form = form.take(form.second != ONE)
    active = dag.mark_descendants(field)
    nodes = np.flatnonzero(dag.mark_ancestors(np.concatenate([form.first, form.second])) & active)
    is_nonlinear = dag.mark_descendants(_select_nonlinear_nodes(dag, nodes, active))
    is_affine = active & ~is_nonlinear
    if gather_mask(is_affine, _list_products(dag, nodes)[1]).all(axis=1).any():
        return None
    is_square = (form.first == ONE) & (dag.code[form.second] == square.code)
    sides = np.where(
        is_square, dag.get_operands(form.second * is_square), [form.first, form.second]
    )
    is_quadratic = ~(gather_mask(is_nonlinear, sides[0]) | gather_mask(is_nonlinear, sides[1]))
    other_refs = np.concatenate([form.first[~is_quadratic], form.second[~is_quadratic]])
    users = np.flatnonzero(dag.mark_ancestors(other_refs) & is_nonlinear)
    operands = np.concatenate([dag.list_operands(users)[1], other_refs])
    predictors = find_unique(operands[gather_mask(is_affine, operands)])
    return FieldTerms(
        _convert_to_terms(dag, form.take(is_quadratic)),
        _convert_to_terms(dag, form.take(~is_quadratic)),
        predictors,
        find_unique(
            np.concatenate([predictors, sides[gather_mask(is_affine, sides) & is_quadratic]])
        ),
        form.factor[is_quadratic],
    )


def select_location_variables(split: FieldTerms, field: Ints, candidates: Ints) -> Ints:
    """Return the `candidates` that only shift the affine nodes, as intercepts and slopes do."""
    dag = split.quadratic.dag
    roots = build_single_ref_rows(split.affine_nodes)
    form = collect_linear_form(dag, roots, len(roots.row), dag.mark_descendants(field))
    if form is None:
        return NO_NODES
    is_factor = dag.mark_ancestors(np.concatenate([split.factors, form.factor[form.second != ONE]]))
    is_shift = dag.mark_ancestors(split.affine_nodes)
    candidates = candidates[is_shift[candidates] & ~is_factor[candidates]]
    active = dag.mark_descendants(candidates)
    nonlinear = _select_nonlinear_nodes(dag, np.flatnonzero(is_shift & active), active)
    return candidates[~dag.mark_ancestors(nonlinear)[candidates]]


def find_long_sums(split: FieldTerms, field: Ints, min_length: int, max_count: int) -> LongSums:
    """Return the sums of `min_length` elements or more, which would make a precision dense.

    They come from a sum-to-zero constraint, or from subtracting a mean. If they are more than
    `max_count`, or have unknown coefficients, none is returned.
    """
    dag = split.quadratic.dag
    nodes = np.flatnonzero(dag.mark_ancestors(split.affine_nodes) & dag.mark_descendants(field))
    nodes = nodes[dag.count_operands(nodes) >= 2 * min_length]
    if 0 < len(nodes) <= max_count and (predictor := expand_linear_predictor(dag, nodes)):
        coefficients = predictor.build_design_matrix(field)
        if coefficients is not None:
            return LongSums(nodes, coefficients, predictor.offsets)
    return LongSums(NO_NODES, np.zeros((0, len(field))), np.zeros(0))


def _convert_to_terms(dag: ExpressionGraph, form: LinearForm) -> Terms:
    return Terms(dag, form.weight, multiply_refs(dag, form.factor, form.first), form.second)


def _list_products(dag: ExpressionGraph, nodes: Ints) -> tuple[Ints, Ints]:
    """Return the node and the pair of factors of each product in the sums among `nodes`."""
    users, operands = dag.list_operands(nodes[dag.code[nodes] == op.SUM])
    return users[::2], operands.reshape(-1, 2)


def _select_nonlinear_nodes(dag: ExpressionGraph, nodes: Ints, active: Mask) -> Ints:
    """Return the `nodes` that are functions, or that multiply two `active` nodes."""
    sums, pairs = _list_products(dag, nodes)
    is_product = gather_mask(active, pairs).all(axis=1)
    return np.concatenate([nodes[dag.code[nodes] > op.SUM], sums[is_product]])
