"""Compiled loops over a dense X and over the variables, which dominate the solver's run time.

`columns[j]` is column j of X in its stored dtype. Entries become float64 in registers only, as
`columns[j, i] - center[j]`, since float32 sums are too imprecise for the solver to converge. The
`center` of an integer X must be integer-valued. Each loop over the observations processes a block
of four columns, which reduces cache traffic.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_function, jit_helper

Floats = NDArray[np.float64]
Matrix = NDArray[Any]
ColumnBlock = tuple[int, int, int, int]

_SIMD = {"reassoc", "contract"}
_INTEGER_BIAS = 1.5 * 2**52
_INTEGER_BIAS_BITS = int(np.float64(_INTEGER_BIAS).view(np.int64))


class Design(NamedTuple):
    """The arrays of a `Problem` that a sweep reads."""

    columns: Matrix
    center: Floats
    basis: Floats  # the covariates' basis vectors, of which the first is all ones


class Conditionals(NamedTuple):
    """What determines the update of each variable. The first six are those of a `Quadratic`."""

    d: Floats
    g: Floats
    b: Floats
    f: Floats
    projection: Floats
    c: Floats
    s: Floats  # the variance of βⱼ given inclusion
    base_logodds: Floats  # the prior log-odds + ½ log(sⱼ / slab variance)
    couplings: Floats  # of `Moments`


class Moments(NamedTuple):
    """The sums over the observations that a sweep with weights D = diag(d) needs."""

    squares: Floats  # x̃ⱼᵀDx̃ⱼ
    cross: Floats  # X̃ᵀDB, for the covariates' basis B
    couplings: Floats  # x̃ⱼᵀDx̃ₖ for the variables that a sweep reads together; may be empty


class SlabTerms(NamedTuple):
    """The moments of each βⱼ under the approximation."""

    s: Floats  # the variance given inclusion
    log_shrinkage: Floats  # log(sⱼ / slab variance)
    variance: Floats
    second_moment: Floats
    divergence: float  # Σ αⱼ KL(N(μⱼ, sⱼ) ‖ slab)


class SweepState(NamedTuple):
    """The arrays that a sweep updates in place."""

    alpha: Floats
    mu: Floats
    residual: Floats  # the response minus X̃αμ
    w: Floats  # `w` and `prior_residual` are as in `CovariateFit`
    prior_residual: Floats


@jit_helper
def _get_column_block(first: int, step: int, p: int) -> ColumnBlock:
    """Return four consecutive column indices from `first`, clamped to the range of `p`."""
    return (
        first,
        min(max(first + step, 0), p - 1),
        min(max(first + 2 * step, 0), p - 1),
        min(max(first + 3 * step, 0), p - 1),
    )


@jit_helper
def _load_entry(columns: Matrix, j: int, i: int, center: float) -> float:
    """Return the centred entry. Without `reassoc`, the subtraction precedes any sum."""
    value = columns[j, i]
    if isinstance(value, (np.float32, np.float64)):
        return float(np.float64(value) - center)
    # Adding to the bits of a float whose ULP is 1 is faster than the int-to-float instruction.
    return float(
        np.int64(_INTEGER_BIAS_BITS + np.int64(value)).view(np.float64) - (_INTEGER_BIAS + center)
    )


@jit_function(fastmath=_SIMD)
def compute_moments(
    columns: Matrix, center: Floats, d: Floats, dz: Floats
) -> tuple[Floats, Floats]:
    """Return xⱼᵀDxⱼ and xⱼᵀDZ for every j, where D = diag(`d`) and `dz` is (DZ)ᵀ."""
    p, n = columns.shape
    m = len(dz)
    squares, cross = np.empty(p), np.empty((p, m))
    d, leading = d.copy(), (dz[0] if m else d).copy()  # Numba's arrays are aligned for vector loads
    for first in range(0, p, 4):
        j0, j1, j2, j3 = _get_column_block(first, 1, p)
        c0, c1, c2, c3 = center[j0], center[j1], center[j2], center[j3]
        q0 = q1 = q2 = q3 = g0 = g1 = g2 = g3 = 0.0
        for i in range(n):
            x0, x1 = _load_entry(columns, j0, i, c0), _load_entry(columns, j1, i, c1)
            x2, x3 = _load_entry(columns, j2, i, c2), _load_entry(columns, j3, i, c3)
            w, z = d[i], leading[i]
            q0, q1, q2, q3 = q0 + w * x0 * x0, q1 + w * x1 * x1, q2 + w * x2 * x2, q3 + w * x3 * x3
            g0, g1, g2, g3 = g0 + z * x0, g1 + z * x1, g2 + z * x2, g3 + z * x3
        squares[j0], squares[j1], squares[j2], squares[j3] = q0, q1, q2, q3
        for k in range(m):
            if k:
                g0 = g1 = g2 = g3 = 0.0
                for i in range(n):
                    g0 += dz[k, i] * _load_entry(columns, j0, i, c0)
                    g1 += dz[k, i] * _load_entry(columns, j1, i, c1)
                    g2 += dz[k, i] * _load_entry(columns, j2, i, c2)
                    g3 += dz[k, i] * _load_entry(columns, j3, i, c3)
            cross[j0, k], cross[j1, k], cross[j2, k], cross[j3, k] = g0, g1, g2, g3
    return squares, cross


@jit_function(fastmath=_SIMD)
def multiply_transposed(columns: Matrix, center: Floats, vectors: Floats) -> Floats:
    """Return the inner product of each centred column with each row of `vectors`."""
    p, n = columns.shape
    count = len(vectors)
    products = np.empty((p, count))
    for first in range(0, p, 2):
        j0, j1 = first, min(first + 1, p - 1)
        c0, c1 = center[j0], center[j1]
        k = 0
        while k + 4 <= count:  # each converted entry serves four vectors
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
            for i in range(n):
                x0, x1 = _load_entry(columns, j0, i, c0), _load_entry(columns, j1, i, c1)
                v0, v1 = vectors[k, i], vectors[k + 1, i]
                v2, v3 = vectors[k + 2, i], vectors[k + 3, i]
                a0, a1, a2, a3 = a0 + x0 * v0, a1 + x0 * v1, a2 + x0 * v2, a3 + x0 * v3
                b0, b1, b2, b3 = b0 + x1 * v0, b1 + x1 * v1, b2 + x1 * v2, b3 + x1 * v3
            products[j0, k], products[j0, k + 1] = a0, a1
            products[j0, k + 2], products[j0, k + 3] = a2, a3
            products[j1, k], products[j1, k + 1] = b0, b1
            products[j1, k + 2], products[j1, k + 3] = b2, b3
            k += 4
        for rest in range(k, count):
            a0 = b0 = 0.0
            for i in range(n):
                a0 += vectors[rest, i] * _load_entry(columns, j0, i, c0)
                b0 += vectors[rest, i] * _load_entry(columns, j1, i, c1)
            products[j0, rest], products[j1, rest] = a0, b0
    return products


@jit_function(fastmath=_SIMD)
def multiply_columns(columns: Matrix, center: Floats, beta: Floats) -> Floats:
    """Return the centred X times `beta`."""
    p, n = columns.shape
    total = np.zeros(n)
    for j in range(p):
        b, c = beta[j], center[j]
        if b != 0:
            for i in range(n):
                total[i] += b * _load_entry(columns, j, i, c)
    return total


@jit_helper(fastmath=_SIMD, forceinline=True)
def _add_variance_terms(
    columns: Matrix,
    center: Floats,
    basis: Floats,
    b: Floats,
    block: ColumnBlock,
    v: Floats,
    variance_terms: Floats,
) -> None:
    """Add Σ vⱼ xᵢⱼ (xᵢⱼ - 2 basisᵢᵀbⱼ) over the variables j of `block` to `variance_terms`."""
    j0, j1, j2, j3 = block
    c0, c1, c2, c3 = center[j0], center[j1], center[j2], center[j3]
    v0, v1, v2, v3 = v[0], v[1], v[2], v[3]
    w0, w1, w2, w3 = _compute_cross_weights(v, b, block, 0)
    for i in range(len(variance_terms)):
        x0, x1 = _load_entry(columns, j0, i, c0), _load_entry(columns, j1, i, c1)
        x2, x3 = _load_entry(columns, j2, i, c2), _load_entry(columns, j3, i, c3)
        first_two = x0 * (v0 * x0 + w0) + x1 * (v1 * x1 + w1)
        variance_terms[i] += first_two + x2 * (v2 * x2 + w2) + x3 * (v3 * x3 + w3)
    for k in range(1, len(basis)):
        w0, w1, w2, w3 = _compute_cross_weights(v, b, block, k)
        for i in range(len(variance_terms)):
            x0, x1 = _load_entry(columns, j0, i, c0), _load_entry(columns, j1, i, c1)
            x2, x3 = _load_entry(columns, j2, i, c2), _load_entry(columns, j3, i, c3)
            variance_terms[i] += basis[k, i] * (w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3)


@jit_helper
def _compute_cross_weights(
    v: Floats, b: Floats, block: ColumnBlock, k: int
) -> tuple[float, float, float, float]:
    j0, j1, j2, j3 = block
    return -2 * v[0] * b[j0, k], -2 * v[1] * b[j1, k], -2 * v[2] * b[j2, k], -2 * v[3] * b[j3, k]


@jit_helper(forceinline=True)
def compute_variance(alpha: Any, mu: Any, s: Any) -> Any:
    """Return the variance of β, which is N(`mu`, `s`) with probability `alpha` and otherwise 0."""
    return alpha * (s + (1 - alpha) * mu**2)


@jit_helper(fastmath={"contract"}, forceinline=True)
def update_variable(
    conditionals: Conditionals, state: SweepState, lane: int, j: int, score: float
) -> float:
    """Update (αⱼ, μⱼ) and the covariates' fit, and return the change of αⱼμⱼ.

    μⱼ = sⱼ (gradientⱼ + cⱼ αⱼ μⱼ) and logit αⱼ = base_logoddsⱼ + μⱼ² / 2sⱼ. The gradient of the log
    likelihood in βⱼ is `score`, which is x̃ⱼᵀD·residual, with the covariates projected out. If the
    arrays of several grid points are concatenated, `j` belongs to point number `lane`.
    """
    g, b, f = conditionals.g, conditionals.b, conditionals.f
    w, prior_residual = state.w, state.prior_residual
    basis_size, prior_size = g.shape[1], f.shape[1]
    r = state.alpha[j] * state.mu[j]
    for k in range(basis_size):
        score -= g[j, k] * w[lane * basis_size + k]
    for k in range(prior_size):
        score += f[j, k] * prior_residual[lane * prior_size + k]
    score += conditionals.c[j] * r
    state.mu[j] = mu = conditionals.s[j] * score
    state.alpha[j] = alpha = 1 / (1 + math.exp(-conditionals.base_logodds[j] - 0.5 * mu * score))
    change: float = alpha * mu - r
    for k in range(basis_size):
        w[lane * basis_size + k] -= change * b[j, k]
    for k in range(prior_size):
        prior_residual[lane * prior_size + k] -= change * f[j, k]
    return change


@jit_function(fastmath=_SIMD)
def run_sweep(
    design: Design,
    conditionals: Conditionals,
    state: SweepState,
    step: int,
    computes_variance: bool,
) -> Floats:
    """Update each (αⱼ, μⱼ) of `state`: first to last if `step` is 1, last to first if it is -1.

    Returns the sums that the η update needs, accumulated while the columns are in cache, or zeros
    if `computes_variance` is false.
    """
    columns, center, basis = design
    d, projection, s = conditionals.d, conditionals.projection, conditionals.s
    alpha, mu, residual = state.alpha, state.mu, state.residual
    p, n = columns.shape
    residual, d = residual.copy(), d.copy()  # aligned, as in `compute_moments`
    variance_terms = np.zeros(n)
    v = np.zeros(4)
    j = 0 if step > 0 else p - 1
    previous, change = j, 0.0
    for updated_count in range(p + 1):
        # One loop subtracts the previous variable's change and computes the current one's score.
        current = j if updated_count < p else previous
        previous_center, current_center, score = center[previous], center[current], 0.0
        for i in range(n):
            residual_value = residual[i] - change * _load_entry(
                columns, previous, i, previous_center
            )
            residual[i] = residual_value
            score += d[i] * _load_entry(columns, current, i, current_center) * residual_value
        if updated_count == p:
            break

        previous, change = j, update_variable(conditionals, state, 0, j, score)
        block_index = updated_count % 4
        v[block_index] = compute_variance(alpha[j], mu[j], s[j])
        if computes_variance and (block_index == 3 or updated_count == p - 1):
            block = _get_column_block(j - step * block_index, step, p)
            _add_variance_terms(columns, center, basis, projection, block, v, variance_terms)
            v[:] = 0
        j += step
    state.residual[:] = residual
    return variance_terms


@jit_function(fastmath={"reassoc"})
def compute_indicator_divergence(
    alpha: Floats, log_included: Floats, log_excluded: Floats
) -> float:
    """Return the KL divergence from Bernoulli(`alpha`) to the prior inclusion probabilities."""
    total = 0.0
    for j in range(len(alpha)):
        a = alpha[j]
        included = a * (vector_math.log(a) - log_included[j])
        excluded = (1 - a) * (vector_math.log(1 - a) - log_excluded[j])
        total += (included if a > 0 else 0.0) + (excluded if a < 1 else 0.0)
    return total


@jit_function(fastmath={"reassoc"})
def compute_slab_terms(alpha: Floats, mu: Floats, c: Floats, slab_variance: Floats) -> SlabTerms:
    """Return the terms for the precisions `c` that the likelihood gives the coefficients."""
    s, log_shrinkage, variance, second_moment = (
        np.empty(len(c)),
        np.empty(len(c)),
        np.empty(len(c)),
        np.empty(len(c)),
    )
    divergence = 0.0
    for j in range(len(c)):
        shrinkage = 1 / (1 + slab_variance[j] * c[j])
        s[j], log_shrinkage[j] = slab_variance[j] * shrinkage, vector_math.log(shrinkage)
    for j in range(len(c)):
        variance[j] = compute_variance(alpha[j], mu[j], s[j])
        second_moment[j] = alpha[j] * (s[j] + mu[j] ** 2)
    for j in range(len(c)):
        divergence += second_moment[j] / slab_variance[j] - alpha[j] * (1 + log_shrinkage[j])
    return SlabTerms(s, log_shrinkage, variance, second_moment, divergence / 2)
