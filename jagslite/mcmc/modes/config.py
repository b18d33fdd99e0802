"""The thresholds of the search for modes. None affects the invariance of the posterior."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModeSearchConfig:
    """Costs count operands, and masses are natural logarithms relative to the largest."""

    # A basin that attracts a quarter of the starts escapes this many with probability 0.001.
    # A costly density gets fewer, down to the second number.
    initial_start_count: int = 24
    min_start_count: int = 10
    # Each of many groups may miss a mode. These further starts keep the expected number constant.
    starts_per_group_doubling: float = 2.5
    # In few dimensions a start is cheap, and there are at least this many divided by the size.
    initial_coordinate_count: int = 80
    max_start_count: int = 1500
    # A large mixture gets starts this many widths from the optimum of its pooled density, of which
    # more than half typically reach the highest mode. That optimum is sought from a few starts.
    pooled_start_count: int = 10
    pooled_start_spread: float = 12.0
    max_pooled_search_count: int = 4
    # The pooled fit of a mixed model gets pairs of opposite starts around its best optimum, between
    # these numbers of widths away. A costly density gets fewer, down to the second number.
    mirror_pair_count: int = 16
    min_mirror_pair_count: int = 2
    mirror_start_spreads: tuple[float, float] = (50.0, 800.0)
    # The first round's cost, at about 40 gradients for each start, and that of all rounds.
    initial_cost: float = 1e7
    max_cost: float = 2e8
    max_conditional_cost: float = 4e7  # which each chain repeats
    evaluation_overhead: int = 100
    # The search ends once each important optimum was reached this often, and there are this many
    # starts for each.
    min_hit_count: int = 4
    starts_per_mode: int = 10
    important_log_mass: float = -7.0
    # Optima count as one mode if their log densities differ by at most the first number, and that
    # on the line between them falls by at most the second. Any kernel crosses such a valley.
    max_connected_difference: float = 4.0
    max_connected_drop: float = 1.5
    # Masses from widths along the coordinates ignore correlation. An optimum is discarded if its
    # estimate is lower than the largest by this margin, plus the second for each coordinate.
    screening_margin: float = 12.0
    screening_margin_per_coordinate: float = 1.0
    # Each jump evaluates all the fitted modes: their number times size² is bounded by the second.
    max_mode_count: int = 48
    max_mixture_size: int = 8000
    importance_draw_count: int = 80
    # Below this mass for the second mode, jumps end with warm-up. Below the next, there are few.
    negligible_log_mass: float = -14.0
    minor_log_mass: float = -2.5
    # Jumps in each iteration. More coordinates make them less likely and other kernels costlier.
    min_jump_count: int = 3
    max_jump_count: int = 10
    unimportant_jump_period: int = 8  # if only one mode is important
    # This fraction of the jumps ignores the estimated masses, which may be inaccurate.
    uniform_fraction: float = 0.25
    # A search that is conditional on other variables waits until those have converged.
    conditional_search_iterations: tuple[int, int] = (100, 400)
    # Between these iterations, a chain leaves a region whose mass is lower by this margin.
    relocation_iterations: tuple[int, int] = (12, 400)
    relocation_margin: float = 8.0
    first_final_check_iteration: int = 50  # from here on, a chain that passes is not checked again
    # Relabelled modes have log densities within this tolerance.
    relabeling_tolerance: float = 0.002


DEFAULT_SEARCH_CONFIG = ModeSearchConfig()
