"""Expansion of log likelihoods in a standard normal z as mixtures of logistic-normal integrands.

A likelihood has the required form if exp(ℓ) = Σₘ exp(cₘ) · gₘ(z), where no cₘ depends on z and
    log gₘ(z) = tₘ z − Σⱼ nₘⱼ softplus(aⱼ + bⱼ z),    nₘⱼ > 0.
Sums over discrete nodes give nested `log_add_exp` nodes, which are multiplied out as polynomials.
A capture history, for example, becomes a polynomial in p(z) and 1 − p(z), whose few monomials gₘ
all individuals have in common.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    LinearForm,
    build_single_ref_rows,
    collect_linear_form,
    sum_by_row,
)
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import log_add_exp, log_sum_exp, softplus
from jagslite.ir.refs import NEGATIVE_INFINITY, ONE, ZERO, encode_constants
from jagslite.jit.pointers import Ints, Mask

# Pairs of an atom and its weight, sorted. An atom is the index j of a softplus node, or the number
# of those plus the index of a factor of z.
_Monomial = tuple[tuple[int, float], ...]
_Polynomial = dict[_Monomial, int]  # the values are indices of coefficients
_UNIT = 0  # the index of the coefficient log 1


class LogisticMixtures(NamedTuple):
    """Row i has the components `integrand_indices[i]`, with the `log_coefficients[i]`.

    Rows are padded with coefficients of −inf. `operands` are for `build_log_integrals`, unpacked.
    """

    log_coefficients: Expr
    integrand_indices: Ints
    operands: tuple[Expr, ...]


class _TooManyProductsError(Exception):
    pass


class _Coefficients:
    """Log coefficients, whose nodes are created later in a batch for each level, to vectorise."""

    def __init__(self, leaves: Ints, max_product_count: int) -> None:
        self._leaves, self._remaining_count = np.append(ZERO, leaves), max_product_count
        self._levels = [0] * len(self._leaves)
        self._indices: dict[tuple[tuple[int, int], ...], int] = {}

    def _define(self, pairs: list[tuple[int, int]]) -> int:
        """Return the index of log Σ exp(first + second) over the `pairs` of indices."""
        if len(pairs) == 1 and _UNIT in pairs[0]:
            return max(pairs[0])
        index = self._indices.setdefault(tuple(pairs), len(self._levels))
        if index == len(self._levels):
            self._levels.append(1 + max(self._levels[k] for pair in pairs for k in pair))
        return index

    def sum_products(self, factors: list[tuple[_Polynomial, _Polynomial]]) -> _Polynomial:
        """Return the sum of the products of the pairs of polynomials in `factors`."""
        pairs = defaultdict(list)
        for left, right in factors:
            self._remaining_count -= len(left) * len(right)
            if self._remaining_count < 0:
                raise _TooManyProductsError
            for left_monomial, first in left.items():
                for right_monomial, second in right.items():
                    pairs[_multiply_monomials(left_monomial, right_monomial)].append(
                        (first, second)
                    )
        return {monomial: self._define(summands) for monomial, summands in pairs.items()}

    def build_refs(self, dag: ExpressionGraph) -> Ints:
        """Return the ref of each coefficient, followed by −inf."""
        refs = np.full(len(self._levels) + 1, NEGATIVE_INFINITY)
        refs[: len(self._leaves)] = self._leaves
        by_level = defaultdict(list)
        for pairs, index in self._indices.items():
            by_level[self._levels[index]].append((index, pairs))
        for _, definitions in sorted(by_level.items()):
            padded = np.full((len(definitions), max(len(p) for _, p in definitions), 2), -1)
            for row, (_, pairs) in zip(padded, definitions, strict=True):
                row[: len(pairs)] = pairs
            values = log_sum_exp(Expr(dag, refs[padded]).sum())
            refs[[index for index, _ in definitions]] = values.refs
        return refs


def _multiply_monomials(left: _Monomial, right: _Monomial) -> _Monomial:
    if not left or not right:
        return left or right
    weights = dict(left)
    for atom, weight in right:
        weights[atom] = weights.get(atom, 0.0) + weight
    return tuple(sorted(weights.items()))


def _collect_form(dag: ExpressionGraph, refs: Ints, active: Mask) -> LinearForm | None:
    """Return `refs` as a linear form, or None if they have a product of two `active` nodes."""
    form = collect_linear_form(dag, build_single_ref_rows(refs), len(refs), active)
    if form is None or (form.first != ONE).any():
        return None
    return form.take(form.weight != 0)


def _split_rows(row: Ints, key: Ints, weight: np.ndarray, row_count: int) -> list[_Monomial]:
    """Return the sorted pairs of a key and its total weight, for each row."""
    size = int(key.max(initial=0)) + 1
    entries, inverse = np.unique(row * size + key, return_inverse=True)
    totals = np.bincount(inverse, weight, len(entries))
    pairs = list(zip((entries % size).tolist(), totals.tolist(), strict=True))
    ends = entries.searchsorted(size * np.arange(row_count + 1)).tolist()
    return [tuple(pairs[start:end]) for start, end in itertools.pairwise(ends)]


def expand_mixtures(
    log_likelihoods: Expr, z: Ints, max_softplus_count: int, max_product_count: int
) -> LogisticMixtures | None:
    """Return the expansion of the vector `log_likelihoods` in the single variable `z`.

    Returns None if they do not have the required form, or the expansion exceeds either maximum.
    """
    dag, active = log_likelihoods.dag, log_likelihoods.dag.mark_descendants(z)
    nodes = np.flatnonzero(active & dag.mark_ancestors(log_likelihoods.refs))
    codes = dag.code[nodes]
    atoms, sums = nodes[codes == softplus.code], nodes[codes == log_add_exp.code]
    is_supported = np.isin(codes, (op.VARIABLE, op.SUM, softplus.code, log_add_exp.code))
    if not is_supported.all() or not 0 < len(atoms) <= max_softplus_count:
        return None
    predictors = _collect_form(dag, dag.get_operands(atoms), active)
    if predictors is None or not np.isin(predictors.second, (ONE, z[0])).all():
        return None
    roots, root_indices = np.unique(log_likelihoods.refs, return_inverse=True)
    rows = np.concatenate([dag.get_operands(sums[:, None], np.arange(2)).ravel(), roots])
    if (form := _collect_form(dag, rows, active)) is None:
        return None
    constant, linear = form.take(form.second == ONE), form.take(form.second == z[0])
    logistic = form.take(dag.get_codes(form.second) == softplus.code)
    nested = form.take(dag.get_codes(form.second) == log_add_exp.code)
    if (
        (np.concatenate([logistic.factor, nested.factor]) != ONE).any()
        or not (logistic.weight < 0).all()
        or not ((nested.weight > 0) & (nested.weight % 1 == 0)).all()
        or not np.isfinite(form.weight[form.second != ONE]).all()
    ):
        return None

    factors, factor_indices = np.unique(linear.factor, return_inverse=True)
    monomials = _split_rows(
        np.concatenate([logistic.row, linear.row]),
        np.concatenate([atoms.searchsorted(logistic.second), len(atoms) + factor_indices]),
        np.concatenate([-logistic.weight, linear.weight]),
        len(rows),
    )
    children = _split_rows(nested.row, sums.searchsorted(nested.second), nested.weight, len(rows))
    leaves = constant.sum_coefficients(dag, constant.row, len(rows)).refs
    coefficients = _Coefficients(leaves, max_product_count)
    try:
        polynomials = _expand_rows(coefficients, monomials, children, len(sums))
    except _TooManyProductsError:
        return None

    integrands: dict[_Monomial, int] = {}
    table = np.full((len(roots), max(map(len, polynomials)), 2), (0, -1))
    for row, polynomial in zip(table, polynomials, strict=True):
        row[: len(polynomial)] = [
            (integrands.setdefault(monomial, len(integrands)), coefficient)
            for monomial, coefficient in polynomial.items()
        ]
    a, b = (
        part.sum_coefficients(dag, part.row, len(atoms))
        for part in (predictors.take(predictors.second == second) for second in (ONE, z[0]))
    )
    return LogisticMixtures(
        Expr(dag, coefficients.build_refs(dag)[table[root_indices, :, 1]]),
        table[root_indices, :, 0],
        (a, b, *_build_integrand_operands(dag, list(integrands), len(atoms), factors)),
    )


def _expand_rows(
    coefficients: _Coefficients,
    monomials: list[_Monomial],
    children: list[_Monomial],
    sum_count: int,
) -> list[_Polynomial]:
    """Return the polynomials of the rows from 2 · `sum_count` on.

    Row r is leaf r times `monomials[r]` times powers of the sums `children[r]`. Sum s adds the rows
    2s and 2s + 1.
    """
    sums: list[_Polynomial] = []

    def factorize_row(row: int) -> tuple[_Polynomial, _Polynomial]:
        left = {monomials[row]: row + 1}
        right: _Polynomial = {(): _UNIT}
        for child, power in children[row]:
            for _ in range(int(power)):
                left, right = coefficients.sum_products([(left, right)]), sums[child]
        return left, right

    for row in range(0, 2 * sum_count, 2):
        sums.append(coefficients.sum_products([factorize_row(row), factorize_row(row + 1)]))
    rows = range(2 * sum_count, len(monomials))
    return [coefficients.sum_products([factorize_row(row)]) for row in rows]


def _build_integrand_operands(
    dag: ExpressionGraph, monomials: list[_Monomial], softplus_count: int, factors: Ints
) -> list[Expr]:
    """Return the tilts t and the sparse matrix n of `monomials`."""
    row = np.repeat(np.arange(len(monomials)), list(map(len, monomials)))
    atom, weight = np.array([pair for monomial in monomials for pair in monomial]).T
    is_linear = atom >= softplus_count
    tilt_factors = factors[atom[is_linear].astype(np.int64) - softplus_count]
    tilts = sum_by_row(
        dag, row[is_linear], encode_constants(weight[is_linear]), tilt_factors, len(monomials)
    )
    starts = row[~is_linear].searchsorted(np.arange(len(monomials) + 1))
    return [tilts, *map(tilts.wrap_operand, (starts, atom[~is_linear], weight[~is_linear]))]
