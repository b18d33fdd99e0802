"""Thresholds of the rules for dense Gaussian fields."""

from dataclasses import dataclass

from jagslite.mcmc.adaptation.config import AdaptationConfig

# Each evaluation factorises a matrix, and slice sampling draws a few hyperparameters almost
# independently. Proposals are therefore fitted early, and then do more of the work.
_ADAPTATION_CONFIG = AdaptationConfig(
    first_draw_fit_iteration=50, first_draw_fit_selection_iteration=100, draw_fit_work_ratio=5.0
)


@dataclass(frozen=True)
class DenseFieldConfig:
    # Each field adds its own matrix operations to the graph, which are built one field at a time.
    max_field_count: int = 64
    # A precision matrix with a smaller fraction of non-zero entries is left to the sparse rules.
    min_precision_density: float = 0.5
    # Each coefficient that is integrated out costs a pair of triangular solves in an evaluation.
    max_coefficient_count: int = 40
    # Each relation is tested for linearity with a pass over the graph.
    max_coefficient_relation_count: int = 24
    # Residuals times the squared number of coefficients: the products that an evaluation sums.
    max_gram_product_count: int = 2_000_000
    # Filling and factorising the covariance of the observations may cost this many times as much
    # as for the fields. Beyond that, the precision of the fields is the smaller matrix.
    max_fill_growth: int = 10
    max_factorization_growth: int = 30
    # A gradient costs about three evaluations. Up to this many variables, slice sampling and fitted
    # proposals need less work than NUTS for each independent draw.
    max_gradient_free_count: int = 4
    # Pseudo-data are fitted at this many knots on each side of the field's current variance, which
    # covers a factor of 9 in its standard deviation. Each knot adds two variables per predictor,
    # so a field with very many predictors, which determine its variance well, gets only one knot.
    knot_radius: int = 3
    max_interpolated_predictor_count: int = 10_000
    adaptation: AdaptationConfig = _ADAPTATION_CONFIG
