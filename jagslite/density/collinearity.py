"""A change of variables that orthogonalises nearly collinear coefficients.

With covariates such as Unix times or powers of a calendar year, the design A is so ill-conditioned
that AᵀA loses the solution to rounding and no mass matrix can be estimated. Here each nearly
dependent column is replaced by its residual from a regression on the other columns, as in
Gram-Schmidt orthogonalisation. That is a shear x = Tu with det T = 1, so the density of u needs no
Jacobian, and any T is valid: the estimate of A only has to be good enough to condition it.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from jagslite.density.constraints import find_constraint_slacks
from jagslite.density.linear_predictor import LinearPredictor, expand_linear_predictor
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, gather_mask, sum_by_row
from jagslite.ir.expr import Expr
from jagslite.ir.functions import split_affine, square
from jagslite.ir.refs import ONE, convert_refs_to_indices, encode_constants, find_unique
from jagslite.ir.small_arrays import fill_array, find_nonzero, has_all, has_any
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints

# A pivot is the squared norm of a column's residual, relative to that of the column.
_TARGET_PIVOT = 1e-4
_RIDGE = 1e-13  # keeps the Gram matrix positive definite
_MIN_RESIDUAL = 1e-14  # relative norm, below which a column is exactly dependent
_MAX_ROUNDS = 12
_MAX_SINGLE_THREADED_SIZE = 2000  # elements of a design for which BLAS starts no threads
_MAX_SCREENED_ROWS, _MAX_SCREENED_COLUMNS = 4000, 128


class Shear(NamedTuple):
    """x = Tu for `variables` x. The matrices are SciPy sparse arrays."""

    variables: Ints
    matrix: Any
    inverse: Any

    def apply(self, u: Expr) -> Expr:
        return _multiply(self.matrix, u)

    def invert(self, x: Expr) -> Expr:
        return _multiply(self.inverse, x)


def _multiply(matrix: Any, vector: Expr) -> Expr:
    entries = matrix.tocoo()
    weights, nodes = encode_constants(entries.data), vector.refs[entries.col]
    return sum_by_row(vector.dag, entries.row.astype(np.int64), weights, nodes, matrix.shape[0])


def find_shear(terms: Terms, variables: Ints, min_pivot: float) -> Shear | None:
    """Return the shear of those `variables` that need one, if any pivot is below `min_pivot`."""
    if len(variables) < 2:
        return None
    rows = _find_rows(terms, variables)
    sample = _build_design(rows.subsample(_MAX_SCREENED_ROWS), variables)
    if sample is None or not _may_be_collinear(sample, variables, min_pivot):
        return None
    design = _build_design(rows, variables)
    return design and _orthogonalize(design, variables, min_pivot)


class _Rows(NamedTuple):
    """The Hessian of the density is about −Σ precision·∇first·∇secondᵀ."""

    first: Expr
    second: Ints
    precisions: Floats
    scale_nodes: Ints  # an unknown factor of each precision, or ONE

    def subsample(self, count: int) -> "_Rows":
        if len(self.second) <= count:
            return self
        indices = np.random.default_rng(0).choice(len(self.second), count, replace=False)
        return _Rows(
            self.first[indices],
            self.second[indices],
            self.precisions[indices],
            self.scale_nodes[indices],
        )


def _find_rows(terms: Terms, variables: Ints) -> _Rows:
    """Return the operands of nonlinear operations, and the factors of products, in `variables`."""
    dag = terms.dag
    active = dag.mark_descendants(variables)
    nodes = find_nonzero(dag.mark_ancestors(terms.refs) & active)
    nodes = nodes[dag.code[nodes] > op.ELEMENT]
    if len(slacks := find_constraint_slacks(terms)):
        nodes = nodes[~np.isin(dag.get_operands(nodes), slacks)]
    operands = dag.get_operands(nodes)

    # The constant by which each node is multiplied, in a term or in another node's operand.
    multipliers, scale_nodes = fill_array(len(dag) + 1, 1.0, float), fill_array(len(dag) + 1, ONE)
    coefficients, inner, _ = split_affine(Expr(dag, operands))
    is_symbolic = inner.is_symbolic
    multipliers[inner.refs[is_symbolic]] = np.abs(coefficients[is_symbolic])
    terms = terms.order_factors(square.code)
    left, right = terms.left, terms.right
    multipliers[right], scale_nodes[right] = np.abs(terms.weight), left
    is_square = dag.code[nodes] == square.code
    precisions = np.where(is_square, multipliers[nodes], np.minimum(multipliers[nodes] ** 2, 1))

    is_product = gather_mask(active, left) & gather_mask(active, right)
    is_product &= dag.code[right] <= op.SUM
    factors, weights = (
        np.array([left[is_product], right[is_product]]),
        np.abs(terms.weight[is_product]),
    )
    operand_scales = np.where(is_square, scale_nodes[nodes], ONE)
    return _Rows(
        Expr(dag, np.concatenate([operands, *factors])),
        np.concatenate([operands, *factors[::-1]]),
        np.concatenate([precisions, weights, weights]),
        np.concatenate([operand_scales, fill_array(factors.size, ONE)]),
    )


def _build_design(rows: _Rows, variables: Ints) -> LinearPredictor | None:
    """Return the weighted design A, with entries only for `variables`."""
    dag, row_count = rows.first.dag, len(rows.second)
    design = expand_linear_predictor(dag, rows.first.refs)
    if design is None:
        return None
    design = design.take(dag.build_mask(variables)[design.nodes] & np.isfinite(design.weights))
    precisions = np.where(np.isfinite(rows.precisions), rows.precisions, 0.0)
    # The two factors of a product get the same norm.
    norms = np.zeros(len(dag) + 1)
    indices, other_indices = (
        convert_refs_to_indices(x, len(dag)) for x in (rows.first.refs, rows.second)
    )
    norms[indices] = np.sqrt(np.bincount(design.rows, design.weights**2, row_count))
    has_both = (norms[indices] > 0) & (norms[other_indices] > 0)
    precisions[has_both] *= norms[other_indices][has_both] / norms[indices][has_both]
    # An unknown precision lies between 1 and 1/mean(y²) or above, so their geometric mean is used.
    groups = find_unique(rows.scale_nodes).searchsorted(rows.scale_nodes)
    mean_squares = (np.bincount(groups, design.offsets**2) / np.bincount(groups))[groups]
    is_estimated = (rows.scale_nodes != ONE) & (mean_squares > 0) & np.isfinite(mean_squares)
    precisions[is_estimated] /= np.sqrt(mean_squares[is_estimated])
    design = design._replace(weights=design.weights * np.sqrt(precisions)[design.rows])
    return design.take(design.weights != 0)


def _may_be_collinear(design: LinearPredictor, variables: Ints, min_pivot: float) -> bool:
    """Screen a sample of rows cheaply, by the pivots of the columns that have the most entries."""
    if not has_any(design.rows[1:] == design.rows[:-1]):  # then the columns are orthogonal
        return False
    columns = design.find_columns(variables)
    counts = np.bincount(columns, minlength=len(variables))
    screened = (-counts).argsort(kind="stable")[
        : min(np.count_nonzero(counts), _MAX_SCREENED_COLUMNS)
    ]
    if len(screened) < np.count_nonzero(counts):
        # A nearly constant covariate is collinear with group intercepts, however many they are.
        is_shared = np.bincount(design.rows)[design.rows] > 1
        low, high = np.full((2, len(variables)), [[np.inf], [0.0]])
        np.minimum.at(low, columns[is_shared], np.abs(design.weights[is_shared]))
        np.maximum.at(high, columns[is_shared], np.abs(design.weights[is_shared]))
        if ((low < high) & (high < low * (1 + np.sqrt(min_pivot)))).any():
            return True
        design = design.take(np.isin(columns, screened))
    matrix = design.build_design_matrix(variables[screened])
    assert matrix is not None
    matrix /= np.sqrt(np.square(matrix).sum(axis=0))
    is_small = matrix.size <= _MAX_SINGLE_THREADED_SIZE
    with contextlib.nullcontext() if is_small else blas.limit_to_one_thread():
        gram = matrix.T @ matrix
        gram.flat[:: len(screened) + 1] += _RIDGE
        if not has_all(np.isfinite(gram)):
            return False
        return has_any(np.linalg.cholesky(gram).diagonal() ** 2 < min_pivot)


def _orthogonalize(design: LinearPredictor, variables: Ints, min_pivot: float) -> Shear | None:
    """Regress the dependent columns on the others, in rounds, as one round is only approximate."""
    from scipy import sparse
    from scipy.sparse import linalg

    used, columns = np.unique(design.find_columns(variables), return_inverse=True)
    size = len(used)
    matrix = sparse.csc_array((design.weights, (design.rows, columns)), (len(design.offsets), size))
    identity: Any = sparse.eye_array(size, format="csc")
    shear, inverse, original_norms = identity, identity, linalg.norm(matrix, axis=0)
    for round_index in range(_MAX_ROUNDS):
        norms = linalg.norm(matrix, axis=0)
        scaled = matrix @ sparse.diags_array(1 / norms)
        gram = sparse.csc_array(scaled.T @ scaled + _RIDGE * identity)
        factor = linalg.splu(gram, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        pivots = factor.U.diagonal()[factor.perm_c]
        if pivots.min() >= (_TARGET_PIVOT if round_index else min_pivot):
            break
        dependent, basis = (
            np.flatnonzero(pivots < _TARGET_PIVOT),
            np.flatnonzero(pivots >= _TARGET_PIVOT),
        )
        solution = linalg.spsolve(gram[basis][:, basis], gram[basis][:, dependent])
        coefficients = sparse.coo_array(solution.reshape((len(basis), len(dependent))))
        i, j = basis[coefficients.row], dependent[coefficients.col]
        values = coefficients.data * norms[j] / norms[i]
        step = sparse.csc_array((values, (i, j)), (size, size))
        matrix, shear, inverse = (
            matrix - matrix @ step,
            shear - shear @ step,
            inverse + step @ inverse,
        )
        is_null = linalg.norm(matrix, axis=0) < _MIN_RESIDUAL * original_norms
        if is_null.any():  # such columns stay as they are, so that rounding cannot identify them
            return _orthogonalize(design.take(~is_null[columns]), variables, min_pivot)
    changes = sparse.coo_array(shear - identity)
    changes.eliminate_zeros()
    if not len(sheared := np.union1d(changes.row, changes.col)):
        return None
    return Shear(variables[used[sheared]], *(m[sheared][:, sheared] for m in (shear, inverse)))
