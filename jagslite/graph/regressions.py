"""The likelihood of a large regression, as factors that have no operand for an entry of its design.

The likelihood of n normal rows with precisions wᵢτ depends only on the weighted means and
covariances of [X y]. For any m rows [X′ y′] that have the same ones, and c = Σwᵢ/m,
    ∏ᵢ N(yᵢ | xᵢ·θ, wᵢτ) = ∏ₖ N(y′ₖ | x′ₖ·θ, cτ) · (τ/2π)^((n − m)/2) · c^(−m/2) · ∏ᵢ √wᵢ.
The m rows are an ordinary regression with the same intercept and correlations, so every rule of
the planner applies. They come from the QR factorisation of √w·[1 X y], which has no cancellation.

A logit, probit or log regression has none, and its sum over the rows is one node.
"""

from dataclasses import dataclass, replace

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.graph.predictors import NotLinearError, Predictor
from jagslite.ir.expr import Expr
from jagslite.ir.functions import exp, log, softplus
from jagslite.ir.refs import ONE, are_nodes, decode_constants, encode_constants
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import Distribution, DistributionSpec, saddle_point
from jagslite.library.continuous import NORMAL
from jagslite.library.design_matrices import RowSum, get_coefficients, iterate_chunks
from jagslite.library.discrete import BERNOULLI, BINOMIAL, POISSON
from jagslite.library.formulas import LOG_2PI
from jagslite.library.special import log_phi, logfact
from jagslite.library.specs import POSITIVE, Parameter
from jagslite.numerics.blocked_qr import compute_triangular_factors

REGRESSION_FAMILIES = NORMAL, BERNOULLI, BINOMIAL, POISSON
MIN_WIDE_COLUMN_COUNT = 512  # of the rules for indicators, only spike and slab takes so many
_LINKED_FAMILIES = (
    (NORMAL, ""),
    (BERNOULLI, "ilogit"),
    (BERNOULLI, "phi"),
    (BINOMIAL, "ilogit"),
    (POISSON, "exp"),
)
_MIN_ROWS_PER_COLUMN = 10
# In a row, on average over a sample. The nodes of a row omit zeros, so they suit a sparser matrix.
_MAX_ZERO_COUNT, _SAMPLED_ROW_COUNT = 32, 256
_MIN_EQUIVALENT_ROW_COUNT = 256  # rules that count observations then find many
_MAX_ROUNDING_ERROR = 1e-10  # of a column's standard deviation, relative to its mean

_OMITTED_ROWS = DistributionSpec(
    "omitted normal rows",
    "The factor (tau/2π)^(count/2) · exp(log_constant)",
    (
        Parameter("tau", "precision", POSITIVE),
        Parameter("count", "number of rows"),
        Parameter("log_constant", "offset"),
    ),
    lambda _, tau, count, log_constant: 0.5 * (count * (log(tau) - LOG_2PI)) + log_constant,
    support_point=None,
)


@dataclass(frozen=True)
class Regression:
    """The observed `factor`, with the `parameters` of its distribution."""

    factor: Factor
    parameters: list[Predictor]
    scales: Floats  # the binomial size of each row, or the factor w of its precision
    precision: Ints  # the ref of τ

    @staticmethod
    def from_parameters(factor: Factor, parameters: list[Predictor]) -> "Regression":
        """Return the regression, or raise `NotLinearError` if `factor` is none or is invalid."""
        spec, (predictor, *others) = factor.distribution.spec, parameters
        if (spec, predictor.inverse_link) not in _LINKED_FAMILIES or predictor.is_constant:
            raise NotLinearError
        scales, precision = np.broadcast_to(1.0, len(factor)), np.array([ONE])
        for blocks, inverse_link in others:
            if inverse_link or len(precision := get_coefficients(blocks)) > 1:
                raise NotLinearError
            scales = blocks[0].values[:, 0]
        if spec is BINOMIAL:
            scales = scales * decode_constants(precision)  # NaN if the size is unknown
        regression = Regression(factor, parameters, scales, precision)
        if not regression._is_valid():
            raise NotLinearError
        return regression

    @property
    def predictor(self) -> Predictor:
        return self.parameters[0]

    @property
    def is_normal(self) -> bool:
        return self.factor.distribution.spec is NORMAL

    @property
    def has_many_rows(self) -> bool:
        """Whether `build_summary_factors` suits it: the design is dense and has many more rows."""
        blocks, row_count = self.predictor.blocks, len(self.factor)
        if row_count < _MIN_ROWS_PER_COLUMN * len(get_coefficients(blocks)):
            return False
        rows = slice(0, None, max(row_count // _SAMPLED_ROW_COUNT, 1))
        zero_count = sum((block.values[rows] == 0).sum(axis=1).mean() for block in blocks)
        return bool(zero_count <= _MAX_ZERO_COUNT)

    @property
    def is_wide(self) -> bool:
        """Whether `build_product_factor` suits it."""
        return any(len(b.coefficients) >= MIN_WIDE_COLUMN_COUNT for b in self.predictor.blocks)

    @property
    def _response(self) -> Floats:
        return self.factor.x.values

    def _is_valid(self) -> bool:
        """Return whether every row is in the support, and needs no special numerical form."""
        y, scales = self._response, self.scales
        if self.is_normal:
            has_precision = are_nodes(self.precision) | (decode_constants(self.precision) > 0)
            return bool(np.isfinite(y @ y) and scales.min() > 0 and has_precision[0])
        sizes = y if self.factor.distribution.spec is POISSON else scales
        return (
            self.predictor.varies_by_row
            and all((x == np.rint(x)).all() for x in (y, sizes))
            and bool(((y >= 0) & (y <= sizes)).all())
            and not saddle_point.is_large(self.factor.x.wrap_operand(sizes.max() * len(y)))
        )

    def build_summary_factors(self) -> list[Factor]:
        """Return observed factors whose log densities sum to that of all the rows."""
        with blas.limit_to_one_thread():
            return self._build_normal_factors() if self.is_normal else [self._build_sum_factor()]

    def build_product_factor(self) -> Factor:
        """Return a factor with all the rows, in which a wide block has one node for each row."""
        spec, dag = self.factor.distribution.spec, self.factor.x.dag
        parameters = [each.build_rows(dag, MIN_WIDE_COLUMN_COUNT) for each in self.parameters]
        return replace(self.factor, distribution=Distribution(spec, parameters))

    def _build_normal_factors(self) -> list[Factor]:
        wrap_constant, dag = self.factor.x.wrap_operand, self.factor.x.dag
        blocks, weights = self.predictor.blocks, self.scales
        rows = _build_equivalent_rows(
            [*(b.values for b in blocks), self._response[:, None]], weights
        )
        scale, precision = weights.sum() / len(rows), Expr(dag, self.precision)
        means = Expr(dag, get_coefficients(blocks))[None].dot(rows[:, :-1])
        log_constant = (np.log(weights).sum() - len(rows) * np.log(scale)) / 2
        constants = map(wrap_constant, np.array([[len(weights) - len(rows)], [log_constant]]))
        return [
            self._build_factor(
                rows[:, -1], Distribution(NORMAL, [means, precision * float(scale)])
            ),
            self._build_factor(np.zeros(1), Distribution(_OMITTED_ROWS, [precision, *constants])),
        ]

    def _build_sum_factor(self) -> Factor:
        """Return the factor Σᵢ wᵢ·f(sᵢ·xᵢ·θ) + slopes·θ + constant."""
        family, (blocks, inverse_link) = self.factor.distribution.spec, self.predictor
        y, ones = self._response, np.broadcast_to(1.0, len(self.factor))
        minus_ones, coefficients = np.broadcast_to(-1.0, len(y)), get_coefficients(blocks)
        slopes, constant = np.zeros(len(coefficients)), 0.0
        if inverse_link == "phi":
            row_sum = RowSum(log_phi, blocks, ones, 2 * y - 1)
        elif family is BERNOULLI:
            row_sum = RowSum(softplus, blocks, minus_ones, 1 - 2 * y)
        else:
            slopes = np.concatenate([y @ block.values for block in blocks])
            constant = -logfact.apply(y).sum()
            if family is POISSON:
                row_sum = RowSum(exp, blocks, minus_ones, ones)
            else:
                row_sum = RowSum(softplus, blocks, -self.scales, ones)
                constant += logfact.apply(self.scales).sum() - logfact.apply(self.scales - y).sum()
        spec = DistributionSpec(
            "regression rows",
            "The likelihood of all the rows of a regression",
            (Parameter("theta", "coefficients", rank=1),),
            lambda _, theta: row_sum.build_node(theta) + theta.dot(slopes) + float(constant),
            support_point=None,
        )
        theta = Expr(self.factor.x.dag, coefficients[None])
        return self._build_factor(np.zeros(1), Distribution(spec, [theta]))

    def _build_factor(self, values: Floats, distribution: Distribution) -> Factor:
        """Return a factor with the observed `values`, which has the labels of the first rows."""
        factor = self.factor
        x = Expr(factor.x.dag, encode_constants(values))
        elements = np.arange(len(values)) % len(factor)
        return Factor(factor.relation, factor.array, elements, x, distribution)


def _build_equivalent_rows(matrices: list[Floats], weights: Floats) -> Floats:
    """Return a few rows that have the weighted means and covariances of the joined `matrices`."""
    triangles: list[Floats] = []
    for rows, chunk in iterate_chunks([np.broadcast_to(1.0, (len(weights), 1)), *matrices]):
        chunk *= np.sqrt(weights[rows, None])
        stacked = [*triangles, compute_triangular_factors(chunk[None])[0]]
        triangles = [np.asarray(np.linalg.qr(np.concatenate(stacked), mode="r"))]
    # The first row has the means, and the Gram matrix of the others is the covariance matrix.
    triangle = triangles[0][:, 1:] / triangles[0][0, 0]
    means, factor = triangle[0], triangle[1:]
    # An intercept must stay exactly 1.
    columns = [column for matrix in matrices for column in matrix.T]
    is_constant = np.linalg.norm(factor, axis=0) < _MAX_ROUNDING_ERROR * np.abs(means)
    is_constant[is_constant] = [np.ptp(columns[j]) == 0 for j in np.flatnonzero(is_constant)]
    row_count = max(_MIN_EQUIVALENT_ROW_COUNT, 2 * len(means))
    # These cosines are orthogonal, with mean 0 and variance 1.
    angles = np.outer(np.arange(0.5, row_count), np.arange(1, len(factor) + 1)) * np.pi / row_count
    return np.where(is_constant, [x[0] for x in columns], means + 2**0.5 * np.cos(angles) @ factor)
