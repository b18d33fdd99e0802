"""Thresholds of the rules for individual effects and for long Markov sequences."""

from dataclasses import dataclass


@dataclass(frozen=True)
class IndividualEffectConfig:
    # NUTS samples fewer effects than this about as fast as quadrature removes them.
    min_individual_count: int = 100
    # Each distinct predictor is evaluated at some 50 points, so many individuals must have it.
    min_individuals_per_predictor: int = 20
    # Multiplying out the sums over discrete nodes takes a microsecond for each product.
    max_products_per_individual: int = 100
    # The number of points grows with the square root of an individual's number of trials.
    max_trial_count: int = 500
    # Tracing a ridge takes some 60 gradients for each node that is left, and following it costs
    # the square of their number.
    max_ridge_size: int = 48

    # NUTS samples the activity centres of fewer individuals than this as fast.
    min_location_count: int = 30
    # The likelihood vanishes as the detection scale to twice this power, so the grid stays small.
    min_detected_count: int = 5
    # Measured with 9 to 49 traps, NUTS is as fast as quadrature at about this relative cost.
    max_relative_cost: float = 1.0
    # Each distinct detection function has its own table. Beyond this multiple of one individual's
    # number of terms, individuals share few tables. Beyond the total, the tables fill their memory.
    max_detectors_per_term: int = 8
    max_detector_count: int = 4000

    # Variable elimination takes shorter sequences one state at a time, and merges equal parts.
    min_sequence_length: int = 21
    # Cyclic reduction costs the cube of the number of values for each state. Below this total, the
    # recursion saves milliseconds, which would not repay its compilation.
    min_reduction_cost: int = 2000
    # A step of the recursion costs the square of the number of values.
    max_state_value_count: int = 32

    # Fusing fewer sums saves microseconds, which would not repay the compilation of its operations.
    min_fused_sum_count: int = 1000
