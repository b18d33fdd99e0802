"""The thresholds by which planner rules choose. None affects the posterior, only the speed."""

from dataclasses import dataclass, field

from jagslite.planner.config.counts import CountConfig
from jagslite.planner.config.dense_fields import DenseFieldConfig
from jagslite.planner.config.gaussian_fields import GaussianFieldConfig
from jagslite.planner.config.indicators import IndicatorConfig
from jagslite.planner.config.individual_effects import IndividualEffectConfig
from jagslite.planner.config.mixtures import MixtureConfig
from jagslite.planner.config.modes import ModeConfig
from jagslite.planner.config.symmetries import SymmetryConfig


@dataclass(frozen=True, eq=False)  # hashed by identity, in the keys of cached analyses
class PlannerConfig:
    """Costs count the operands that one evaluation reads, and never seconds."""

    # Up to this many variables mix well in one block even without a gradient, so a rule may remove
    # the gradient if it leaves no more.
    max_small_block_size: int = 12
    # From this cost on, even those few get NUTS if only moving bounds or kinks prevent it.
    min_gradient_operand_count: int = 3000

    # Summing out builds a copy of a node's terms for each of its values.
    max_summed_value_count: int = 12
    # Summing out may make the graph this many times larger, and an evaluation half as many times.
    max_summation_growth: int = 10
    # Sequential elimination takes a round for each node of a Markov sequence. Beyond this length,
    # cyclic reduction takes logarithmically many.
    max_sequential_rounds: int = 20
    # Summing out is undone if it leaves more nodes than this to be updated one after another.
    max_coupled_variable_count: int = 24
    # Discrete nodes are not summed out if this many conjugate probabilities have a prior with at
    # most this concentration, as in a topic model.
    min_sparse_probability_count: int = 50
    max_sparse_concentration: float = 0.25
    # Each step of the series for a Poisson count multiplies over its binomial observations.
    max_replicate_count: int = 200

    # From this many trials with a guessing probability, their fused form repays its analysis.
    min_fused_guessing_count: int = 1000

    # Enumeration also builds a copy of the terms for each value, but evaluates them only once.
    max_enumerated_value_count: int = 256
    max_enumeration_cost: int = 30_000_000
    # With more colour classes than this, single-site updates are cheaper than a program for each.
    max_enumeration_class_count: int = 12

    # A finite variable that is slice sampled also gets candidates from its whole range: this many
    # if its density is smooth, and otherwise as many as this cost allows.
    min_candidate_count: int = 2
    max_candidate_cost: int = 200_000

    # A factorisation may cost this much for each product in the precision matrix. Beyond that,
    # separate blocks for the crossed factors are cheaper.
    max_fill_ratio: int = 20
    # Each relation is tested for joint normality with the others, which takes quadratic time.
    max_gaussian_relation_count: int = 24
    # A relation with up to this many variables, such as an intercept, joins every crossed block.
    max_shared_relation_size: int = 16
    # An integrated block is factorised at each evaluation: this bounds its cost times the number
    # of remaining variables.
    max_integration_cost: int = 200_000
    # A state-space sequence exceeds that bound if it is this sparse and leaves this few variables.
    max_sequence_cost_per_state: int = 200
    max_sequence_parameter_count: int = 4
    # From this size on, effects with replicated data identify their scales, and Gibbs steps mix.
    min_identifying_effect_count: int = 48

    # NUTS needs long trajectories, and so loses to augmentation, only from this sequence length on.
    min_augmented_sequence_length: int = 60
    # Each trial costs an auxiliary draw. This many are allowed for each operand of the prior of a
    # long sequence, and proportionally fewer for a shorter one.
    max_trials_per_operand: float = 2.0
    long_sequence_length: int = 400
    # Augmentation mixes slowly if more than this fraction of trials lie in runs of one outcome
    # that have at least this length.
    max_long_run_fraction: float = 0.25
    long_run_length: int = 30

    # Subsampling needs a nearly normal posterior: this many rows, and this many for each squared
    # number of coefficients. The rows must be this fraction of all terms, as the rest are not
    # subsampled.
    min_subsampled_row_count: int = 200
    min_rows_per_squared_coefficient: int = 10
    min_subsampled_term_fraction: float = 0.8

    # The spike-and-slab kernel draws up to this many other coefficients in its dense block.
    max_spike_slab_covariate_count: int = 64

    # The sizes of a mixture's components change by about √n in a sweep, so the autocorrelation time
    # grows in proportion to n. An iteration has a sweep for each so many observations.
    observations_per_mixture_sweep: int = 100
    max_mixture_sweep_count: int = 50
    # A pass moves a component by one or two positions, and costs far less than the allocations.
    label_swap_pass_count: int = 4
    # A run of moves that split and merge components replaces most of those sweeps. The number of
    # small components changes only between runs, so an iteration has several.
    max_component_run_count: int = 5
    # A run has this many moves times √n. At n = 5,000 they cost about twice its allocations.
    component_move_factor: float = 4.5
    max_mixture_node_count: int = 64  # of the quadrature; about 2% of runs are then rejected
    # Components are not moved once the rest of the stick expects fewer observations than this.
    min_moved_component_size: float = 0.005
    mixture_update_count: int = 2  # in each sweep, since α and the unused fractions mix slowly

    counts: CountConfig = field(default_factory=CountConfig)
    indicators: IndicatorConfig = field(default_factory=IndicatorConfig)
    individual_effects: IndividualEffectConfig = field(default_factory=IndividualEffectConfig)
    dense_fields: DenseFieldConfig = field(default_factory=DenseFieldConfig)
    gaussian_fields: GaussianFieldConfig = field(default_factory=GaussianFieldConfig)
    symmetries: SymmetryConfig = field(default_factory=SymmetryConfig)
    mixtures: MixtureConfig = field(default_factory=MixtureConfig)
    modes: ModeConfig = field(default_factory=ModeConfig)
