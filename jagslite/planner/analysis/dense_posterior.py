"""Gaussian fields v ~ N(0, K) and coefficients β, under terms that are squared residuals.

The residuals in v are written as observations Av + r(β) ~ N(0, N), with N diagonal and r affine.
Those that involve a single site are first merged into one for each site. With C = AKAᵀ + N,
    log ∫ N(v; 0, K)·exp(−‖Av + r‖²_N⁻¹/2) dv = −(rᵀC⁻¹r + log det C − log det N)/2
(Rasmussen and Williams 2006, "Gaussian Processes for Machine Learning", chapter 2). With the
residuals that do not involve v, this is quadratic in β, with a precision S and a mode β̂. Its
integral over the p coefficients is its value at β̂, plus (p·log 2π − log det S)/2.

Standard normal vectors z₁, z₂ and z₃ give an exact draw (Hoffman and Ribak 1991):
    β = β̂ + S⁻¹·chol(S)·z₃,    u = chol(K)·z₁,    v = u − KAᵀC⁻¹(Au + r(β) + √N·z₂).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.ir.algebra import (
    Terms,
    build_single_ref_rows,
    collect_linear_form,
    multiply_refs,
    sum_by_row,
)
from jagslite.ir.expr import Expr, concatenate, reciprocal
from jagslite.ir.functions import log, require_nonnegative, sqrt, square
from jagslite.ir.refs import ONE, ZERO, factorize_keys, gather_node_values
from jagslite.jit.pointers import Ints, Mask
from jagslite.library.covariance import CholeskyFactor
from jagslite.library.formulas import LOG_2PI, absolute
from jagslite.library.matrix_lapack import ASYMMETRY_TOLERANCE
from jagslite.planner.analysis.covariance_structure import (
    SpectralFactor,
    find_spectral_factor,
    is_semidefinite_kernel,
)
from jagslite.planner.analysis.dense_fields import can_be_zero
from jagslite.planner.config.dense_fields import DenseFieldConfig

# Smooth kernels are singular to rounding, so chol(K) is that of K with a slightly larger diagonal.
_RELATIVE_JITTER = 1e-10
# Generous bounds on the relative errors of a sum, and of the residual of a solve with jitter.
_SUM_ERROR, _SOLVE_ERROR = 1e-14, 1e-10
_Factor = CholeskyFactor | SpectralFactor


class SparseRows(NamedTuple):
    """A matrix whose entry (`rows[k]`, `columns[k]`) is the expression `values[k]`."""

    rows: Ints
    columns: Ints
    values: Ints

    def take(self, entries: Mask) -> "SparseRows":
        return SparseRows(self.rows[entries], self.columns[entries], self.values[entries])


def collect_coefficients(x: Expr, variables: Ints) -> SparseRows | None:
    """Return the coefficients of the affine `x` in `variables`; the last column is its offset."""
    dag, width = x.dag, len(variables) + 1
    roots = build_single_ref_rows(x.refs)
    form = collect_linear_form(dag, roots, len(x.refs), dag.mark_descendants(variables))
    if form is None:
        return None
    columns = np.full(len(dag), width - 1)
    columns[variables] = np.arange(width - 1)
    keys, entries = factorize_keys(
        form.row * width + gather_node_values(columns, form.second, width - 1)
    )
    values = form.sum_coefficients(dag, entries, len(keys)).refs
    return SparseRows(keys // width, keys % width, values).take(values != ZERO)


class Observations(NamedTuple):
    """A, r and N, and the residuals that do not involve v. A design has a column for each
    coefficient and a last one for the offset.
    """

    loadings: SparseRows  # A
    design: Expr
    precisions: Expr  # 1/N, of the first observations; the others are sites with a known value
    merged_sites: Ints  # those that the first observations measure with a loading of 1
    other_design: Expr
    other_precisions: Expr


def build_observations(
    residuals: Expr, precisions: Expr, sites: Ints, coefficients: Ints
) -> Observations | None:
    """Return the observations of `sites`. The `residuals` beyond `precisions` are exactly 0."""
    dag, row_count, width = residuals.dag, len(residuals.refs), len(coefficients) + 1
    matrix = collect_coefficients(residuals, np.concatenate([sites, coefficients]))
    if matrix is None:
        return None
    loadings = matrix.take(matrix.columns < len(sites))
    dense = matrix.take(matrix.columns >= len(sites))
    design = Expr(dag, np.full((row_count, width), ZERO))
    design.refs[dense.rows, dense.columns - len(sites)] = dense.values
    site_counts = np.bincount(loadings.rows, minlength=row_count)
    is_single = (site_counts[loadings.rows] == 1) & ~can_be_zero(dag, loadings.values)
    is_single &= loadings.rows < len(precisions.refs)
    single, general = loadings.take(is_single), loadings.take(~is_single)

    # Σ pₖ(aₖv + rₖ)² = h(v + r̄)² + Σ pₖ(rₖ − aₖr̄)², with h = Σ pₖaₖ² and r̄ = Σ pₖaₖrₖ/h.
    merged_sites, group = factorize_keys(single.columns)
    count, a = len(merged_sites), Expr(dag, single.values)
    weights = precisions[single.rows] * a
    total = sum_by_row(dag, group, a.refs, weights.refs, count)
    is_replicate = np.bincount(group)[group] > 1
    fractions = np.where(
        is_replicate, (weights * reciprocal(total)[group]).refs, reciprocal(a).refs
    )
    merged = sum_by_row(
        dag,
        (group[:, None] * width + np.arange(width)).ravel(),
        np.repeat(fractions, width),
        design.refs[single.rows].ravel(),
        count * width,
    ).reshape(count, width)
    replicates, other_rows = single.rows[is_replicate], np.flatnonzero(site_counts == 0)
    deviations = design[replicates] - a[is_replicate, None] * merged[group[is_replicate]]

    general_rows, general_indices = factorize_keys(general.rows)
    return Observations(
        SparseRows(
            np.concatenate([np.arange(count), count + general_indices]),
            np.concatenate([merged_sites, general.columns]),
            np.concatenate([np.full(count, ONE), general.values]),
        ),
        Expr(dag, np.concatenate([merged.refs, design.refs[general_rows]])),
        concatenate([total, precisions[general_rows[general_rows < len(precisions.refs)]]]),
        merged_sites,
        Expr(dag, np.concatenate([deviations.refs, design.refs[other_rows]])),
        precisions[np.concatenate([replicates, other_rows])],
    )


def find_independent_blocks(
    loadings: SparseRows, sizes: Ints, config: DenseFieldConfig
) -> list[Ints] | None:
    """Return the observations of each diagonal block of C, or None if C is too costly.

    `sizes` holds the number of sites of each field.
    """
    from scipy.sparse import coo_array, csgraph

    fields, count = np.repeat(np.arange(len(sizes)), sizes)[loadings.columns], len(sizes)
    order = count + loadings.rows.max(initial=0) + 1
    edges = coo_array((np.ones(len(fields)), (fields, count + loadings.rows)), (order, order))
    labels = csgraph.connected_components(edges, directed=False)[1][count:]
    blocks = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    fill_growth = np.sum(np.bincount(fields) ** 2.0) / np.sum(sizes**2.0)
    factorization_growth = sum(len(block) ** 3 for block in blocks) / np.sum(sizes**3.0)
    is_cheap = (
        fill_growth <= config.max_fill_growth
        and factorization_growth <= config.max_factorization_growth
    )
    return blocks if is_cheap and len(fields) else None


class DensePosterior:
    """The normal distribution of v and β given all other variables, and its normalising constant.

    The sites of the fields with the matrices `covariances` are numbered consecutively.
    """

    def __init__(
        self,
        covariances: list[Expr],
        observations: Observations,
        blocks: list[Ints],
        has_gradient: bool,
    ) -> None:
        design, other = observations.design, observations.other_design
        self._dag, self._observations, self._blocks = design.dag, observations, blocks
        self._covariances, self._has_gradient = covariances, has_gradient
        self._starts = np.cumsum([0, *(matrix.shape[0] for matrix in covariances)])
        exact_count = design.shape[0] - observations.precisions.shape[0]
        self._noise_variances = concatenate(
            [reciprocal(observations.precisions), design.wrap_operand(np.zeros(exact_count))]
        )
        self._factor_cache: dict[bytes, _Factor] = {}
        self._variances = design.wrap_operand(np.zeros(design.shape[0]))  # the diagonal of C
        self._factors = [self._factorize_block(block) for block in blocks]
        columns, other_columns = (x.rearrange(np.transpose) for x in (design, other))
        sides = [
            factor.split_inverse(columns[:, block])
            for block, factor in zip(blocks, self._factors, strict=True)
        ]
        sides.append((other_columns, other_columns * observations.other_precisions))
        # The quadratic form in (β, 1) has the matrix left·rightᵀ.
        self._left, self._right = (concatenate(parts) for parts in zip(*sides, strict=True))
        self._coefficient_factor: CholeskyFactor | None = None
        self._mode = design.wrap_operand(np.zeros(0))
        if count := design.shape[1] - 1:
            gram = self._left[:count, None].dot(self._right)
            self._coefficient_factor = CholeskyFactor.from_matrix(
                gram, gram.rearrange(np.diagonal), has_gradient
            )
            self._mode = self._coefficient_factor.solve(-gram[:, count])

    def build_log_integral(self) -> Terms:
        """Return the log of the integral over v and β, which is -inf unless K is definite."""
        observations, mode = self._observations, _append_one(self._mode)
        left, right = (x.rearrange(np.transpose).dot(mode) for x in (self._left, self._right))
        factors = [*self._factors, *filter(None, [self._coefficient_factor])]
        parts = [
            left * right,
            log(observations.precisions),
            *(factor.log_determinant for factor in factors),
        ]
        terms = Terms.from_expressions(self._dag, [-0.5 * part for part in parts])
        exact_count = observations.design.shape[0] - observations.precisions.shape[0]
        constant = 0.5 * (self._mode.shape[0] - exact_count) * LOG_2PI
        return terms + Terms.from_expressions(
            self._dag, [mode[-1:] * constant, *self._build_constraints()]
        )

    def build_error_bound(self) -> Expr:
        """Return a bound on the rounding error of the weighted squared residuals at a draw.

        It is negligible unless a scale is so extreme that the residuals lose all their digits.
        """
        observations, mode = self._observations, _append_one(self._mode)
        count = observations.precisions.shape[0]
        sizes = (self._variances + square(observations.design.dot(mode)))[:count]
        other_squares = square(observations.other_design.dot(mode))
        return _SOLVE_ERROR**2 * sizes[None].dot(
            observations.precisions
        ) + _SUM_ERROR * other_squares[None].dot(observations.other_precisions)

    def build_draw(self, create_noise: Callable[[int], Expr]) -> tuple[Expr, Expr]:
        """Return v and β, given a function that returns a number of standard normal values."""
        dag, observations, coefficients = self._dag, self._observations, self._mode
        if factor := self._coefficient_factor:
            coefficients += factor.solve(factor.multiply(create_noise(coefficients.shape[0])))
        priors = [self._factorize_prior(matrix) for matrix in self._covariances]
        noises = [create_noise(matrix.shape[0]) for matrix in self._covariances]
        u = concatenate([prior.multiply(z) for prior, z in zip(priors, noises, strict=True)])
        (rows, columns, values), count = observations.loadings, observations.design.shape[0]
        errors = create_noise(observations.precisions.shape[0])
        errors = concatenate([errors, u.wrap_operand(np.zeros(count - errors.shape[0]))])
        offsets = observations.design.dot(_append_one(coefficients))
        offsets = Expr(dag, (offsets + sqrt(self._noise_variances) * errors).refs)
        solved = self._solve(sum_by_row(dag, rows, values, u.refs[columns], count) + offsets)
        projected = sum_by_row(dag, columns, values, solved.refs[rows], u.shape[0])
        parts = np.split(projected.refs, self._starts[1:-1])
        v = u - concatenate(
            [
                prior.multiply(prior.multiply(Expr(dag, part), transposed=True))
                for prior, part in zip(priors, parts, strict=True)
            ]
        )
        # As AKAᵀ = C − N, a site that is observed directly needs no product with K.
        merged_count = len(observations.merged_sites)
        direct = self._noise_variances * solved - offsets
        v.refs[observations.merged_sites] = direct.refs[:merged_count]
        return v, coefficients

    def _solve(self, b: Expr) -> Expr:
        """Return C⁻¹b, for vectors along the last axis."""
        refs = np.empty(b.shape, np.int64)
        for block, factor in zip(self._blocks, self._factors, strict=True):
            refs[..., block] = factor.solve(b[..., block]).refs
        return Expr(self._dag, refs)

    def _factorize_block(self, block: Ints) -> _Factor:
        loadings, size = self._observations.loadings, len(block)
        loadings = loadings.take(np.isin(loadings.rows, block))
        fields = self._starts.searchsorted(loadings.columns, side="right") - 1
        # Where a draw multiplies by K to fit noisy observations, C must have the same jitter.
        observations = self._observations
        has_jitter = (
            (block >= len(observations.merged_sites)) & (block < observations.precisions.shape[0])
        ).any()
        products = []
        for field in np.unique(fields):
            rows, columns, values = loadings.take(fields == field)
            rows, sites = block.searchsorted(rows), columns - self._starts[field]
            i, j = np.nonzero(rows[:, None] <= rows)
            upper = np.minimum(sites[i], sites[j]), np.maximum(sites[i], sites[j])
            weights = multiply_refs(self._dag, values[i], values[j])
            if has_jitter:
                jitter = _RELATIVE_JITTER * (sites[i] == sites[j])
                weights = (Expr(self._dag, weights) * (1.0 + jitter)).refs
            products.append(
                [rows[i] * size + rows[j], weights, self._covariances[field].refs[upper]]
            )
        entries, weights, covariances = np.concatenate(products, axis=1)
        matrix = sum_by_row(self._dag, entries, weights, covariances, size**2).reshape(size, size)
        diagonal = matrix.rearrange(np.diagonal) + self._noise_variances[block]
        self._variances.refs[block] = diagonal.refs
        return self._factorize(matrix, diagonal)

    def _factorize_prior(self, matrix: Expr) -> _Factor:
        diagonal = matrix.rearrange(np.diagonal) * (1.0 + _RELATIVE_JITTER)
        return self._factorize(matrix, diagonal)

    def _factorize(self, matrix: Expr, diagonal: Expr) -> _Factor:
        key = _build_key(matrix, diagonal)
        if key not in self._factor_cache:
            factor = find_spectral_factor(matrix, diagonal)
            self._factor_cache[key] = factor or CholeskyFactor.from_matrix(
                matrix, diagonal, self._has_gradient
            )
        return self._factor_cache[key]

    def _build_constraints(self) -> list[Expr]:
        """Require each K to be symmetric and definite. C can be so although K is not."""
        slacks = []
        for matrix in {matrix.refs.tobytes(): matrix for matrix in self._covariances}.values():
            i, j = np.nonzero(np.triu(matrix.refs != matrix.refs.T))
            diagonal = matrix.rearrange(np.diagonal)
            tolerance = ASYMMETRY_TOLERANCE * sqrt(diagonal[i] * diagonal[j])
            slacks.append(tolerance - absolute(matrix[i, j] - matrix[j, i]))
            is_block = _build_key(matrix, diagonal) in self._factor_cache
            if not is_block and not is_semidefinite_kernel(matrix):
                log_determinant = self._factorize_prior(matrix).log_determinant
                slacks.append(log_determinant + np.finfo(float).max)
        return [require_nonnegative(slack) for slack in slacks]


def _build_key(matrix: Expr, diagonal: Expr) -> bytes:
    return np.triu(matrix.refs, 1).tobytes() + diagonal.refs.tobytes()


def _append_one(x: Expr) -> Expr:
    return concatenate([x, x.wrap_operand(np.ones(1))])
