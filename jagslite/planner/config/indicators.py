"""Thresholds of the rules for indicators and other discrete nodes with few values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndicatorConfig:
    # Each submodel is compiled and warmed up separately. These bound their number, and their number
    # times the operands of the model's density.
    max_submodel_count: int = 64
    max_submodel_cost: int = 5_000_000
    # A discrete node that enters the means of this many observed nodes can separate the modes of
    # the coefficients that they have in common.
    min_selected_observation_count: int = 8

    # Fewer binary indicators than this give few enough submodels to sample each separately.
    min_switched_indicator_count: int = 4
    # An iteration factorises a dense matrix of the included coefficients, and warm-up takes two
    # gradients for each coefficient in each window.
    max_switched_coefficient_count: int = 400
    # If the two prior variances of a coefficient have an unknown scale and at most this ratio, NUTS
    # moves between them. The scale then mixes better with the indicators summed out.
    max_summed_variance_ratio: float = 2000.0
