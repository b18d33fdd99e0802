"""Thresholds of the rules for multiple modes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModeConfig:
    # An unknown scale can explain data that are this many prior standard deviations from their
    # mean. A normal mean has one mode up to about 2.8.
    min_prior_conflict: float = 3.0
    # A joint search fits a dense covariance to each mode, which takes quadratically many
    # evaluations. In a larger model it covers the suspects that are in arrays up to the second
    # size, given the other variables.
    max_joint_size: int = 48
    max_shared_array_size: int = 12
    # A mixture with fused rows has a cheap gradient, and nearly always has inferior modes.
    max_joint_mixture_size: int = 200
    # From this cost on, the search for the modes of a mixture has too few starts from the prior.
    min_pooled_cost: int = 3000
    # Given discrete nodes, each chain repeats the joint search. In a hierarchy of more variables
    # than this, it uses its entire budget on the spurious optima at which a scale is near 0.
    max_conditional_hierarchy_size: int = 24
    # Independent groups are searched as a batch, by finite differences, if they are this small.
    max_group_size: int = 4
    # A nonlinear mixed model with at most this many effects of a subject starts from a pooled fit.
    max_subject_effect_count: int = 8
    # The joint search finds the modes of one with fewer variables than this.
    min_mixed_model_size: int = 24
    # In a small model, the effects are the arrays of this many nodes with an unknown scale.
    min_subject_count: int = 6
    # It jumps between modes if it has at most this many other variables. Fitting a mode takes
    # quadratically many evaluations of their marginal density.
    max_population_size: int = 32
    # Evaluations that read more operands than this leave too few starts in the search's budget.
    max_evaluation_cost: int = 1_000_000
