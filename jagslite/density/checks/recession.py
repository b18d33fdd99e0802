"""Directions in which the linear predictors of a model can move without its density decaying.

Let the predictors be η = A·x + c. If the density decays only as ηᵢ falls, a direction d needs
Aᵢ·d ≥ 0, and if it decays on both sides, Aᵢ·d = 0. The solutions form the recession cone.
Collinear covariates and separation (Albert and Anderson 1984) are its usual cases.
"""

from functools import partial

import numpy as np

from jagslite.density.checks.node_densities import (
    Evaluator,
    NodeDensities,
    collect_parent_refs,
    collect_variables,
    split_independent,
    wrap_terms,
)
from jagslite.density.checks.rays import DISTANCES, RayScanner, find_exponentials, move_along_ray
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.jit.pointers import Floats, Ints, Mask

_MAX_FACTORIZATION_COST = 2e9  # predictors times the square of the number of variables
_MAX_INDEPENDENT_SETS = 32
_RANK_TOLERANCE = 3e-15  # relative singular value; a quintic in the calendar year has 2e-14
_MIN_BLOCK_LENGTH = 32  # rows that are factorised together
_CONE_TOLERANCE = 1e-10  # cosine between a row and a direction that counts as 0
_LARGE_STEP = 2.0**200  # makes the constant of a predictor negligible


def mark_nonlinear(dag: ExpressionGraph, variables: Ints) -> Mask:
    """Return a mask of the nodes that depend on `variables`, but not as affine functions."""
    active = dag.mark_descendants(variables)
    nodes = np.flatnonzero(active)
    users, operands = dag.list_operands(nodes[dag.code[nodes] == op.SUM])
    products = users[::2][gather_mask(active, operands).reshape(-1, 2).all(axis=1)]
    return dag.mark_descendants(np.concatenate([nodes[dag.code[nodes] > op.SUM], products]))


def _find_predictors(dag: ExpressionGraph, roots: Ints, variables: Ints) -> Ints:
    """Return the largest affine functions of `variables` among the subexpressions of `roots`."""
    nonlinear = mark_nonlinear(dag, variables)
    _, operands = dag.list_operands(np.flatnonzero(nonlinear & dag.mark_ancestors(roots)))
    candidates = np.concatenate([roots, operands])
    affine = dag.mark_descendants(variables) & ~nonlinear
    return np.unique(candidates[gather_mask(affine, candidates)])


def _normalize_rows(matrix: Floats) -> Floats:
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    return np.asarray(matrix / np.where(norms > 0, norms, 1.0))


def _compute_triangular_factor(matrix: Floats) -> Floats:
    """Return R of `matrix` = QR, from a tree of blocks of rows (Demmel et al. 2012).

    The rounding error of one factorisation grows with the rows, until it hides an exact dependence.
    """
    size = matrix.shape[1]
    block_length = max(4 * size, _MIN_BLOCK_LENGTH)
    while True:
        padding = np.zeros((block_length - len(matrix) % block_length, size))
        factors = np.linalg.qr(
            np.vstack([matrix, padding]).reshape(-1, block_length, size), mode="r"
        )
        if len(matrix := np.reshape(factors, (-1, size))) == size:
            return matrix


def _split_space(matrix: Floats) -> tuple[Floats, Floats]:
    """Return as columns a basis that `matrix` maps to orthonormal vectors, and its null space."""
    _, singular_values, rows = np.linalg.svd(_compute_triangular_factor(matrix))
    rank = np.count_nonzero(singular_values > _RANK_TOLERANCE * singular_values[0])
    return rows[:rank].T / singular_values[:rank], rows[rank:].T


def _project_rows(rows: Floats, basis: Floats) -> Floats:
    """Return unit `rows` in the orthonormal `basis`, with those orthogonal to it set to 0."""
    projected = rows @ basis
    return np.asarray(projected * (np.abs(projected).max(axis=1) > _CONE_TOLERANCE)[:, None])


def _solve_inequalities(rows: Floats) -> tuple[Floats, Mask] | None:
    """Return d with `rows`·d ≥ 0 and the rows that it makes positive, or None if none can be.

    The residual of min |Bᵀw| over w ≥ 1 is such a d, unless it is 0 (Stiemke's lemma).
    """
    if not rows.any():
        return None
    from scipy.optimize import nnls

    basis, _ = _split_space(rows)
    unit_rows = _normalize_rows(rows @ basis)
    total = unit_rows.sum(axis=0)
    weights, _ = nnls(unit_rows.T, -total, maxiter=50 * len(total) + 3 * len(rows))
    direction = total + weights @ unit_rows
    cosines = unit_rows @ direction / np.linalg.norm(direction)
    if not cosines.min() > -_CONE_TOLERANCE or not cosines.max() > _CONE_TOLERANCE:
        return None
    return basis @ direction, cosines > _CONE_TOLERANCE


class RecessionCone:
    """The recession cone of `model` in `variables`, given its other variables.

    Directions are in units in which each column of the design matrix has the same size.
    """

    def __init__(self, model: NodeDensities, variables: Ints, predictors: Ints) -> None:
        dag = self._dag = model.dag
        design, self._intercepts = _compute_design_matrix(model, variables, predictors)
        column_sizes = np.abs(design).max(axis=0, initial=0.0)
        self._design = design / np.where(column_sizes > 0, column_sizes, 1.0)
        model, self._predictors = model.add_variables(Expr(dag, predictors))
        self._origin = model.position[dag.get_state_indices(self._predictors)]
        log_densities = model.substitute(predictors, self._predictors).build_log_densities()
        self._scanner = RayScanner(dag, log_densities, model.position)
        can_rise, can_fall = self._classify_predictors()
        # The bounds of a variable are constraints too.
        self._rows = _normalize_rows(np.vstack([self._design, np.eye(len(variables))]))
        can_rise = np.concatenate([can_rise, np.isinf(dag.high[variables])])
        can_fall = np.concatenate([can_fall, np.isinf(dag.low[variables])])
        self._is_equality, self._sign = ~can_rise & ~can_fall, 1.0 * can_rise - can_fall

    @staticmethod
    def build(model: NodeDensities, variables: Ints) -> "RecessionCone | None":
        """Return the cone, or None if its design matrix is too large or is not finite."""
        children = [f for f in model.latent if any(p.is_symbolic.any() for p in f.get_parents())]
        fixed = collect_variables(children)
        roots = np.concatenate([collect_parent_refs(model.factors), fixed])
        predictors = _find_predictors(model.dag, roots, variables)
        cost = (len(predictors) + len(variables)) * float(len(variables)) ** 2
        if not 0 < cost <= _MAX_FACTORIZATION_COST:
            return None
        cone = RecessionCone(model, variables, predictors)
        # A flat node with random bounds must stay between them, which the scans do not check.
        cone._is_equality[: len(predictors)] |= np.isin(predictors, fixed)
        return cone if np.isfinite(cone._rows).all() else None

    def _classify_predictors(self) -> Mask:
        """Return whether each predictor can rise (row 0) and fall (row 1) without a decay."""
        can_move = np.zeros((2, len(self._predictors)), bool)
        for members in split_independent(
            self._dag, self._scanner.log_densities, self._predictors, _MAX_INDEPENDENT_SETS
        ):
            for side, sign in zip(can_move, (1.0, -1.0), strict=True):
                side[members - self._predictors[0]] = self._scanner.find_nondecaying(
                    members, partial(move_along_ray, 0.0, sign)
                )
        return can_move

    def find_direction(self) -> Floats | None:
        """Return a nonzero direction along which the density does not decay, if one is found."""
        _, basis = _split_space(self._rows[self._is_equality])
        if basis.size:
            inequalities = _project_rows(self._rows * self._sign[:, None], basis)
            candidates = [basis @ column for column in _split_space(inequalities)[1].T[:1]]
            if solution := _solve_inequalities(inequalities):
                candidates.append(basis @ solution[0])
            for direction in candidates:
                if self._is_nondecaying(direction):
                    return np.asarray(direction)
        return self._find_shift_invariance()

    def compute_dimension(self) -> int:
        """Return the dimension of the cone, or 0 if its directions cannot be confirmed."""
        _, basis = _split_space(self._rows[self._is_equality])
        if not basis.size:
            return 0
        inequalities = _project_rows(self._rows * self._sign[:, None], basis)
        while solution := _solve_inequalities(inequalities):
            inequalities = inequalities[~solution[1]]
        return _split_space(inequalities)[1].shape[1] if self.find_direction() is not None else 0

    def _is_nondecaying(self, direction: Floats) -> bool:
        """Confirm `direction`, as a node with several predictors was scanned in one at a time."""
        cosines = self._rows[: len(self._design)] @ direction / np.linalg.norm(direction)
        change = self._design @ direction * (np.abs(cosines) > _CONE_TOLERANCE)
        moved = np.flatnonzero(change)
        if not len(moved):
            return True
        step = change[moved] / np.abs(change).max()
        # A chain that has diverged is too far out to start from, and 0 may violate a constraint.
        return any(
            self._scanner.find_nondecaying(
                self._predictors[moved],
                partial(move_along_ray, origin[moved], step),
                is_joint=True,
                distances=DISTANCES[:40],
            )[0]
            for origin in (self._intercepts, self._origin)
        )

    def _find_shift_invariance(self) -> Floats | None:
        """Return a direction that adds one constant to all the logits of each softmax, if any."""
        dag, refs, predictors = self._dag, self._scanner.log_densities, self._predictors
        is_logit = np.isin(predictors, dag.get_operands(find_exponentials(dag, refs)))
        if np.count_nonzero(is_logit) < 2:
            return None
        terms, logits = wrap_terms(dag, refs), np.flatnonzero(is_logit)
        last = terms.find_max_neighbor_priority(predictors[logits], logits + 1) - 1
        differences = self._design.copy()
        shared = logits[np.isin(last, last[last != logits])]
        differences[shared] -= self._design[last[np.isin(logits, shared)]]
        bounds = self._rows[len(predictors) :][
            (self._is_equality | (self._sign != 0))[len(predictors) :]
        ]
        _, basis = _split_space(np.vstack([differences, bounds]))
        if not len(shared) or not basis.size:
            return None
        change = self._design @ basis[:, 0]
        origin = self._origin.copy()
        origin[shared] -= self._origin[last[np.isin(logits, shared)]]
        evaluate_ray = self._scanner.bind(predictors, is_joint=True)
        values = [
            evaluate_ray(origin + t * change / np.abs(change).max())[0, 0] for t in (-20, 0, 20)
        ]
        return basis[:, 0] if np.ptp(values) < 1e-9 * (1 + abs(values[1])) else None


def _compute_design_matrix(
    model: NodeDensities, variables: Ints, predictors: Ints
) -> tuple[Floats, Floats]:
    """Return A and c, where `predictors` = A · `variables` + c."""
    evaluator = Evaluator(model.dag, predictors, model.position)
    evaluator.assign(variables, 0.0)
    constants, columns = evaluator.evaluate(), []
    for variable in variables[:, None]:
        evaluator.assign(variable, _LARGE_STEP)
        columns.append((evaluator.evaluate() - constants) / _LARGE_STEP)
        evaluator.assign(variable, 0.0)
    return np.column_stack(columns), constants
