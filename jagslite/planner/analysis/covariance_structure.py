"""Forms of a symbolic covariance matrix that spare a Cholesky factorisation at each evaluation.

A matrix s·R + d·I with a constant R has constant eigenvectors. A matrix s·f(A) + diag(d), with
s > 0 and d ≥ 0, is semidefinite for these kernels f, applied to each entry (Schoenberg 1938,
"Metric spaces and positive definite functions"):
    exp(−A)           if A is conditionally negative definite,
    exp(−A^κ)         if A holds Euclidean distances and 0 < κ ≤ 2,
    (1 + A)·exp(−A)   if A holds Euclidean distances, which is a Matérn kernel.
"""

from typing import NamedTuple

import numpy as np

from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.ir.expr import Expr, concatenate, get_operand, reciprocal
from jagslite.ir.functions import exp, log_primitive, sqrt, square
from jagslite.ir.refs import ONE, ZERO
from jagslite.jit import blas
from jagslite.jit.pointers import Floats
from jagslite.library.operators import power
from jagslite.library.products import ProductFactors, split_products
from jagslite.planner.analysis.dense_fields import can_be_zero

_EIGENVALUE_TOLERANCE = 1e-13  # rounding error, relative to the trace


class SpectralFactor(NamedTuple):
    """A = QΛQᵀ for a constant Q, with the methods of a `CholeskyFactor` for L = Q√Λ."""

    eigenvectors: Floats
    eigenvalues: Expr

    @property
    def log_determinant(self) -> Expr:
        return log_primitive(self.eigenvalues)[None].sum()

    def split_inverse(self, b: Expr) -> tuple[Expr, Expr]:
        rotated = _multiply_constant(self.eigenvectors.T, b)
        return rotated, rotated * reciprocal(self.eigenvalues)

    def solve(self, b: Expr) -> Expr:
        return _multiply_constant(self.eigenvectors, self.split_inverse(b)[1])

    def multiply(self, x: Expr, transposed: bool = False) -> Expr:
        if transposed:
            return _multiply_constant(self.eigenvectors.T, x) * sqrt(self.eigenvalues)
        return _multiply_constant(self.eigenvectors, x * sqrt(self.eigenvalues))


def _multiply_constant(matrix: Floats, x: Expr) -> Expr:
    return x[..., None, :].dot(matrix)


def find_spectral_factor(matrix: Expr, diagonal: Expr) -> SpectralFactor | None:
    """Return the factor of the upper triangle of `matrix` with `diagonal`, if it is s·R + d·I."""
    n = diagonal.shape[0]
    if split_products(matrix[0, 1:]).varying.size:
        return None
    upper, differences = np.triu_indices(n, 1), _merge_like_terms(diagonal - diagonal[:1])
    factors = split_products(concatenate([differences, matrix[upper]]))
    if factors.varying.size or not np.isfinite(factors.weights).all():
        return None
    constant = np.diag(factors.weights[:n])
    constant[upper] = factors.weights[n:]
    with blas.limit_to_one_thread():
        eigenvalues, eigenvectors = np.linalg.eigh(constant, UPLO="U")
    return SpectralFactor(
        eigenvectors, Expr(matrix.dag, (factors.scalar * eigenvalues + diagonal[:1]).refs)
    )


def is_semidefinite_kernel(matrix: Expr) -> bool:
    """Return whether the upper triangle of `matrix` has one of the forms above."""
    dag, n = matrix.dag, matrix.shape[0]
    entries = matrix[np.triu_indices(n, 1)]
    factors = split_products(entries)
    if not _has_one_positive_scale(factors) or factors.varying.shape[1] not in (1, 2):
        return False
    varying = Expr(dag, factors.varying)
    is_exponential = exp.matches(varying)
    if (is_exponential.sum(axis=1) != 1).any():
        return False
    argument, diagonal = -get_operand(varying[is_exponential]), matrix.rearrange(np.diagonal)
    factors = split_products(argument)
    if varying.shape[1] == 2:
        excess = _merge_like_terms(varying[~is_exponential] - argument - 1.0)
        is_valid = (excess.refs == ZERO).all() and _is_negative_type(argument, 2.0, n)
    elif not factors.varying.size:
        is_valid = _is_negative_type(argument, 1.0, n)
    elif factors.varying.shape[1] > 1 or not _has_one_positive_scale(factors):
        return False
    elif parts := _match_power(Expr(dag, factors.varying[:, 0])):
        base, exponent = parts
        is_valid = _is_positive(exponent) and dag.get_bounds(exponent.refs)[1][0] <= 2
        is_valid = is_valid and _is_negative_type(base, 2.0, n)
        zero_power = power(base.wrap_operand(np.zeros(1)), exponent)
        diagonal = Expr(
            dag, dag.substitute(diagonal.refs, zero_power.refs[zero_power.is_symbolic], ZERO)
        )
    else:
        return False
    scale = dag.substitute(entries.refs[:1], varying.refs[0], ONE)
    nuggets = _merge_like_terms(diagonal - Expr(dag, scale))
    return bool(is_valid and (dag.get_bounds(nuggets.refs)[0] >= 0).all())


def _match_power(x: Expr) -> tuple[Expr, Expr] | None:
    """Return the bases and the common exponent, if every element of `x` is such a power."""
    if square.matches(x).all():
        return get_operand(x), x.wrap_operand(np.array([2.0]))
    if exp.matches(x).all():  # a constant base b is written as exp(κ·log b)
        logarithms, exponent, varying = split_products(get_operand(x))
        return None if varying.size else (x.wrap_operand(np.exp(logarithms)), exponent)
    if not x.is_symbolic.all() or (x.dag.count_operands(x.refs) != 2).any():
        return None
    base, exponent = get_operand(x), get_operand(x[:1], 1)
    return (base, exponent) if (power(base, exponent).refs == x.refs).all() else None


def _has_one_positive_scale(factors: ProductFactors) -> bool:
    weights = factors.weights
    return bool((weights == weights[0]).all()) and _is_positive(factors.scalar * weights[0])


def _is_positive(x: Expr) -> bool:
    return bool((x.dag.get_bounds(x.refs)[0] >= 0).all() and not can_be_zero(x.dag, x.refs).any())


def _is_negative_type(entries: Expr, exponent: float, n: int) -> bool:
    """Return whether the upper triangle `entries` is s·D, with s > 0, for a constant D whose
    elementwise power `exponent` is conditionally negative definite.
    """
    factors = split_products(entries)
    if factors.varying.size or not _is_positive(factors.scalar) or not (factors.weights > 0).all():
        return False
    powers = np.zeros((n, n))
    powers[np.triu_indices(n, 1)] = factors.weights**exponent
    powers += powers.T
    gram = powers[0] + powers[:, :1] - powers  # twice the inner products about the first site
    with blas.limit_to_one_thread():
        try:
            factor = np.linalg.cholesky(gram + _EIGENVALUE_TOLERANCE * gram.trace() * np.eye(n))
        except np.linalg.LinAlgError:
            return False
    return bool(np.isfinite(factor).all())


def _merge_like_terms(x: Expr) -> Expr:
    predictor = expand_linear_predictor(x.dag, x.refs)
    return predictor.build_expression(x.dag) if predictor else x
