"""The quadratic approximation Σᵢ gᵢηᵢ − hᵢηᵢ²/2 of a likelihood whose design has dense columns.

Expanding each square would create a node operand for each row and pair of columns. With
η = Xθ + ρ, where X holds the dense columns, the sum instead is
    (Xᵀg)·θ − θᵀ(XᵀHX)θ/2 + Σᵢ (gᵢ − hᵢ(Xθ)ᵢ)·ρᵢ − hᵢρᵢ²/2,
and one operation computes Xᵀg and XᵀHX.
"""

import numpy as np

from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, primitive
from jagslite.ir.functions import square
from jagslite.ir.refs import ZERO
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, offset_pointer
from jagslite.numerics.vector_operations import dot

_MIN_DENSE_FRACTION = 0.3  # of the rows in which a dense column is not 0
_MIN_COLUMN_COUNT, _MIN_PRODUCT_COUNT = 4, 100_000
_BLOCK_SIZE = 256  # rows, whose part of X stays in the cache
# Products of smaller entries, relative to the largest of their column, could be slow subnormals.
_NEGLIGIBLE_FRACTION = 1e-30
_MIN_BASIS_ROW_COUNT, _MAX_SAMPLED_ROW_COUNT = 20, 1000
# Of XᵀX for columns of norm 1. A constraint or a shared intercept gives only a few small ones.
_MAX_SMALL_EIGENVALUE, _MIN_SMALL_EIGENVALUE_FRACTION = 0.03, 0.25


@primitive(op.ARRAY)
def _compute_cross_products(result: Floats, address: Floats, g: Floats, h: Floats) -> None:
    """Write, for each column j, (Xᵀg)ⱼ and then (XᵀHX)ⱼₖ for k ≤ j. `address` is that of Xᵀ."""
    row_count, design, weighted = len(g), cast_to_floats(int(address[0])), np.empty(_BLOCK_SIZE)
    for index in range(len(result)):
        result[index] = 0.0
    for start in range(0, row_count, _BLOCK_SIZE):
        size, index, j = min(_BLOCK_SIZE, row_count - start), 0, 0
        while index < len(result):
            column = offset_pointer(design, j * row_count + start)
            for i in range(size):
                weighted[i] = h[start + i] * column[i]
            result[index] += dot(column, g[start:], size)
            for k in range(j + 1):
                other = offset_pointer(design, k * row_count + start)
                result[index + 1 + k] += dot(other, weighted, size)
            index, j = index + j + 2, j + 1


def has_collinear_design(terms: Terms, coefficients: Ints) -> bool:
    """Return whether many combinations of `coefficients` hardly change their predictors.

    That is typical of the basis of a spline. A sample of the sums that read them decides.
    """
    dag = terms.dag
    nodes = find_nonzero(dag.mark_descendants(coefficients))
    nodes = nodes[
        (dag.code[nodes] == op.SUM) & (dag.count_operands(nodes) >= 2 * _MIN_COLUMN_COUNT)
    ]
    if len(nodes) < _MIN_BASIS_ROW_COUNT:
        return False
    nodes = nodes[dag.mark_ancestors(terms.refs)[nodes]]
    nodes = np.random.default_rng(0).permutation(nodes)[:_MAX_SAMPLED_ROW_COUNT]
    if (predictor := expand_linear_predictor(dag, nodes)) is None:
        return False
    predictor = predictor.take(dag.build_mask(coefficients)[predictor.nodes])
    if np.count_nonzero(np.bincount(predictor.rows) >= _MIN_COLUMN_COUNT) < _MIN_BASIS_ROW_COUNT:
        return False
    design = predictor.build_design_matrix(coefficients)
    assert design is not None
    norms = np.linalg.norm(design, axis=0)
    design = np.nan_to_num(design[:, norms > 0] / norms[norms > 0])
    with blas.limit_to_one_thread():
        eigenvalues = np.linalg.eigvalsh(design.T @ design)
    return bool(np.mean(eigenvalues < _MAX_SMALL_EIGENVALUE) >= _MIN_SMALL_EIGENVALUE_FRACTION)


def build_quadratic_likelihood(eta: Expr, g: Expr, h: Expr, field: Ints) -> Terms:
    """Return Σᵢ gᵢηᵢ − hᵢηᵢ²/2, where `eta` is affine in the variables `field`."""
    dag, row_count = eta.dag, eta.shape[0]
    predictor = expand_linear_predictor(dag, eta.refs)
    columns = predictor.find_columns(field) if predictor else field[:0]
    counts = np.bincount(columns[columns >= 0], minlength=len(field))
    variables = field[counts >= _MIN_DENSE_FRACTION * row_count]
    size = len(variables)
    if not predictor or size < _MIN_COLUMN_COUNT or row_count * size**2 < 2 * _MIN_PRODUCT_COUNT:
        return Terms.from_expressions(dag, [g * eta, -0.5 * (h * square(eta))])

    is_dense = predictor.find_columns(variables) >= 0
    dense = predictor.take(is_dense)._replace(offsets=np.zeros(row_count))
    design = dense.build_design_matrix(variables, transposed=True)
    assert design is not None
    magnitudes = np.abs(design)
    design[magnitudes < _NEGLIGIBLE_FRACTION * magnitudes.max(axis=1, keepdims=True)] = 0.0
    dag.retained_arrays.append(design)
    j, k = (indices[1:] - 1 for indices in np.tril_indices(size + 1))  # k is −1 for Xᵀg
    products = _compute_cross_products(
        float(design.ctypes.data), g.pack_vector(), h.pack_vector(), shape=(len(j),)
    )
    theta, is_linear = Expr(dag, variables), k < 0
    j, k = j[~is_linear], k[~is_linear]
    pairs = (theta[j] * theta[k]).refs
    terms = Terms(dag, np.ones(size), products.refs[is_linear], variables)
    terms += Terms(dag, np.where(j == k, -0.5, -1.0), products.refs[~is_linear], pairs)

    rho = predictor.take(~is_dense).build_expression(dag)
    if not (has_remainder := rho.refs != ZERO).any():
        return terms
    fitted = dense.take(has_remainder[dense.rows]).build_expression(dag)
    parts = [g * rho, -0.5 * (h * square(rho)), -(h * Expr(dag, (rho * fitted).refs))]
    return terms + Terms.from_expressions(dag, parts)
