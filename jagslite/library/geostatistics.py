"""GeoBUGS's Gaussian processes on the plane, and its Poisson convolution.

A field S has the mean μ and the covariance R/τ, for correlations R that depend on distance. With
the correlations r between its sites and new ones, the new values T are predicted by kriging:
    T | S ~ N(μ_T + rᵀR⁻¹(S − μ), (R_T − rᵀR⁻¹r)/τ).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.ir.expr import Expr, apply_piecewise, primitive, reciprocal
from jagslite.ir.functions import exp, maximum, require_nonnegative, sqrt, square
from jagslite.jit.pointers import Floats
from jagslite.library import continuous, discrete, multivariate
from jagslite.library.formulas import fold_constants, full_like, mask_invalid
from jagslite.library.operators import power
from jagslite.library.reduction import define_by_reduction
from jagslite.library.shapes import reshape_to_rank
from jagslite.library.specs import NONNEGATIVE, POSITIVE, Condition, Parameter, ShapeError

# Added to a conditional variance, in units of 1/τ, since rounding error would otherwise make it
# negative at a site of S.
_JITTER = 1e-10

_SITES = (
    Parameter("mu", "mean", rank=1),
    Parameter("x", "coordinates", rank=1),
    Parameter("y", "coordinates", rank=1),
)
_FIELD = Parameter("S", "field", rank=1)
_AT_MOST_TWO = Condition("must not exceed 2", lambda kappa: require_nonnegative(2.0 - kappa))


@primitive(
    low=0.0,
    high=1.0,
    partials=lambda y, u: [(-4.0 / math.pi) * sqrt(maximum(1.0 - square(u), 0.0))],
)
def _disc_overlap(u: float) -> float:
    """Return the fraction by which two discs overlap, if their centres are u diameters apart."""
    return 0.0 if u >= 1.0 else 2.0 / math.pi * (math.acos(u) - u * math.sqrt(1.0 - u * u))


class _Kernel(NamedTuple):
    parameters: tuple[Parameter, ...]  # τ, and then those of the correlation
    correlate: Callable[..., Expr]  # (positive distances, the parameters after τ)

    def build_correlations(self, distances: Floats, *arguments: Expr) -> Expr:
        """Return the correlations at a batch of matrices of `distances`."""
        return apply_piecewise(
            distances == 0,
            lambda d, *_: full_like(d, 1.0),
            self.correlate,
            arguments[0].wrap_operand(distances),
            *(x[:, None, None] for x in arguments[1:]),
        )

    def build_variance(self, *arguments: Expr) -> Expr:
        """Return 1/τ, or NaN where a parameter is invalid. An invalid constant is an error."""
        variance = reciprocal(arguments[0])
        for parameter, x in zip(self.parameters, arguments, strict=True):
            for condition in parameter.domain:
                constraint = condition.formula(x)
                for value in x.values[constraint.values == -np.inf][:1]:
                    raise ShapeError(f"{parameter.name} {condition.phrase}, but is {value:g}")
                variance = mask_invalid(constraint, variance)
        return variance

    def convert_field(self, mu: Expr, x: Expr, y: Expr, *arguments: Expr) -> tuple[Expr, Expr]:
        sites = _read_sites(mu, x, y)
        distances = _compute_distances(sites, sites)
        for _, i, j in np.argwhere(np.triu(distances == 0, 1))[:1]:
            raise ShapeError(
                f"sites {i + 1} and {j + 1} have the same coordinates, "
                "so the covariance matrix is singular"
            )
        variance = self.build_variance(*arguments)[:, None, None]
        return mu, variance * self.build_correlations(distances, *arguments)


_EXPONENTIAL = _Kernel(
    (
        continuous.PRECISION,
        Parameter("phi", "decay rate", POSITIVE),
        Parameter("kappa", "smoothness", (*POSITIVE, _AT_MOST_TWO)),
    ),
    # The power of a constant distance is an exponential, which is cheaper than a general power.
    lambda d, phi, kappa: exp(-(power(phi, kappa) * power(d, kappa))),
)
_DISC = _Kernel(
    (continuous.PRECISION, Parameter("alpha", "range", POSITIVE)),
    lambda d, alpha: _disc_overlap(d * reciprocal(alpha)),
)
_KERNELS = {len(kernel.parameters): kernel for kernel in (_EXPONENTIAL, _DISC)}


def _read_sites(mu: Expr, x: Expr, y: Expr) -> Floats:
    """Return the coordinates, of shape (batch, site, 2)."""
    if len(lengths := {mu.shape[1], x.shape[1], y.shape[1]}) > 1:
        raise ShapeError(f"mu, x and y must have the same length, not {sorted(lengths)}")
    sites = np.stack(np.broadcast_arrays(x.values, y.values), axis=-1)
    for _, site, _ in np.argwhere(~np.isfinite(sites))[:1]:
        raise ShapeError(f"x and y must be finite numbers from the data, unlike site {site + 1}")
    return sites


def _compute_distances(rows: Floats, columns: Floats) -> Floats:
    return np.asarray(np.hypot(*np.moveaxis(rows[:, :, None] - columns[:, None], -1, 0)))


def _solve_correlations(matrices: Expr, vectors: Expr) -> Expr:
    """Solve each matrix for the vectors in its row of the batch. Equal matrices share a factor."""
    from jagslite.library.covariance import CholeskyFactor

    count = max(matrices.shape[0], vectors.shape[0])
    vectors = vectors.broadcast_to((count, *vectors.shape[1:]))
    parts = zip(matrices.refs, np.split(vectors.refs, matrices.shape[0]), strict=True)
    solutions = []
    for matrix, part in ((Expr(vectors.dag, a), Expr(vectors.dag, b)) for a, b in parts):
        factor = CholeskyFactor.from_matrix(matrix, matrix.rearrange(np.diagonal), True)
        solutions.append(fold_constants(factor.solve(part), matrix, part).refs)
    return Expr(vectors.dag, np.concatenate(solutions))


def _build_kriging(mu: Expr, x: Expr, y: Expr, field: Expr, *definition: Expr) -> tuple[Expr, Expr]:
    """Return the mean and covariance at new sites. `definition` has the parameters of `field`."""
    if not (kernel := _KERNELS.get(len(definition) - len(_SITES))):
        raise ShapeError(
            'S must be a `spatial.exp` or `spatial.disc` node, in the dialect "openbugs"'
        )
    field_mu, field_x, field_y, *arguments = (
        reshape_to_rank(argument, p.rank, f"the {p.role} {p.name} of S")
        for p, argument in zip(_SITES + kernel.parameters, definition, strict=True)
    )
    new_sites, sites = _read_sites(mu, x, y), _read_sites(field_mu, field_x, field_y)
    if field.shape[1] != sites.shape[1]:
        raise ShapeError(f"S must be all {sites.shape[1]} sites of a field, not {field.shape[1]}")
    among_old, between, among_new = (
        kernel.build_correlations(_compute_distances(rows, columns), *arguments)
        for rows, columns in ((sites, sites), (new_sites, sites), (new_sites, new_sites))
    )
    weights = _solve_correlations(among_old, between)
    explained = weights[:, :, None].dot(between[:, None])
    explained = explained.rearrange(lambda refs: np.minimum(refs, refs.swapaxes(1, 2)))
    correlations = among_new - explained + _JITTER * np.eye(mu.shape[1])
    return (
        mu + weights.dot((field - field_mu)[:, None]),
        kernel.build_variance(*arguments)[:, None, None] * correlations,
    )


def _convert_single_site(mu: Expr, x: Expr, y: Expr, *rest: Expr) -> tuple[Expr, Expr]:
    mean, covariance = _build_kriging(mu[:, None], x[:, None], y[:, None], *rest)
    return mean[:, 0], reciprocal(covariance[:, 0, 0])


# `dialects.geobugs` appends the parameters of S to each prediction.
_PREDICTION_ARITY = len(_SITES) + 1, 2 * len(_SITES) + 1 + max(_KERNELS)

DISTRIBUTIONS = (
    define_by_reduction(
        "spatial.exp",
        "Gaussian process with covariance exp(-(phi d)^kappa) / tau at distance d",
        _SITES + _EXPONENTIAL.parameters,
        multivariate.NORMAL_BY_COVARIANCE,
        _EXPONENTIAL.convert_field,
    ),
    define_by_reduction(
        "spatial.disc",
        "Gaussian process whose correlation is the overlap of discs of diameter alpha",
        _SITES + _DISC.parameters,
        multivariate.NORMAL_BY_COVARIANCE,
        _DISC.convert_field,
    ),
    define_by_reduction(
        "spatial.pred",
        "The values at new sites, given the `spatial.exp` or `spatial.disc` node S",
        (*_SITES, _FIELD),
        multivariate.NORMAL_BY_COVARIANCE,
        _build_kriging,
        argument_counts=_PREDICTION_ARITY,
    ),
    define_by_reduction(
        "spatial.unipred",
        "The value at one new site, given S",
        (*(parameter._replace(rank=0) for parameter in _SITES), _FIELD),
        continuous.NORMAL,
        _convert_single_site,
        argument_counts=_PREDICTION_ARITY,
    ),
    define_by_reduction(
        "dpois.conv",
        "Poisson with mean sum(mu)",
        (Parameter("mu", "means", NONNEGATIVE, rank=1),),
        discrete.POISSON,
        lambda mu: (mu.sum(),),
    ),
)
