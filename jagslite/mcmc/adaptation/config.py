"""The thresholds of warm-up adaptation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdaptationConfig:
    """Thresholds that affect efficiency only: any values leave the posterior invariant.

    Costs count evaluations of the log density or operands of its program, never time, so that a
    seed determines the chain. Fields that end in `_iteration` apply at the ends of windows.
    """

    # Windows double from this length, and so end at iterations 12, 25, 50, 100, 200, 400, …
    first_window_length: float = 12.5

    # --- Which kernels a block has ---
    # Up to this many coordinates, a few hundred draws estimate a dense covariance well.
    max_dense_covariance_size: int = 16
    # From this many operands, a fit to gradients repays the time that it spends in Python.
    min_expensive_operand_count: int = 3000
    # Beyond this many coordinates, a joint independence proposal is rarely accepted.
    max_gradient_fit_size: int = 100
    # The cost of a leapfrog step, in evaluations without a gradient.
    gradient_cost: float = 3.0

    # --- Initial optimisation ---
    # With at most this many coordinates, NUTS reaches the typical set quickly without it.
    max_unoptimized_size: int = 3
    # A smaller initial scale means a gradient above 1e12, as where a hazard grows exponentially.
    # Every trajectory from there diverges.
    min_unoptimized_scale: float = 1e-6
    # A dispersed start keeps its mode unless the central start's has this much more log mass.
    min_log_mass_difference: float = 2.0
    # The bound on |u| for log and logit coordinates, which prevents a scale from collapsing to 0.
    max_optimized_magnitude: float = 16.0
    # Arrays from this size on count as latent variables, which may fit their observations exactly.
    min_latent_array_size: int = 16
    # An effect this many standard deviations out began under a tiny scale, and restarts at 0.
    max_initial_effect: float = 1e4

    # --- NUTS step size and tree depth ---
    # Suits a whitened posterior of moderate dimension.
    initial_step_size: float = 0.25
    # A step size below `min_step_size` at `collapse_iteration` or later means that NUTS does not
    # move. Slice sampling, which has no common step size, is then added.
    min_step_size: float = 1e-6
    collapse_iteration: int = 100
    # Below Stan's 0.8, since an inaccurate step is split rather than lost.
    target_acceptance_rate: float = 0.72
    # A last window with fewer transitions keeps the previous step size, as its average is noise.
    min_final_transition_count: int = 4
    # Until the metric is known, long trajectories cost much and gain little.
    early_max_tree_depth: int = 7
    full_tree_depth_iteration: int = 200
    # Earlier divergences reflect the incomplete metric rather than the posterior.
    divergence_check_iteration: int = 400
    # Above this rate, the target rejection rate is halved and slice sampling joins NUTS.
    max_divergence_rate: float = 0.015
    # The log step size then also falls at once, since the last window has no successor.
    log_step_size_reduction: float = 0.2

    # --- NUTS metric ---
    # Until here the scales follow every draw, as the chain is still far from the typical set.
    online_scale_iteration: int = 25
    # Each direction of the low-rank correction adds two dot products to a leapfrog step.
    max_metric_rank: int = 32
    # A direction is corrected if its variance is off by this factor. Large blocks are noisier.
    small_block_variance_ratio: float = 1.3
    large_block_variance_ratio: float = 2.0
    # The eigenproblem for those directions is cubic in its size. This ratio of that cube to the
    # operands that a window read keeps it to about a tenth of the window's time.
    eigenproblem_work_ratio: float = 0.15
    min_eigenproblem_size: int = 64
    # From this many coordinates, directions also come from this many products with the Hessian,
    # after each window whose leapfrog steps cost several times as much.
    min_lanczos_size: int = 200
    lanczos_step_count: int = 80
    min_lanczos_leapfrog_count: int = 400
    min_lanczos_operand_count: int = 50_000  # so that a gradient outweighs a step's work in Python
    # The history of draws and gradients: enough rows for a metric, in at most about 16 MB.
    min_nuts_history_length: int = 12
    max_nuts_history_length: int = 400
    max_nuts_history_element_count: int = 2_000_000
    # This many transitions, or a quarter of the iterations so far, suffice to estimate from.
    sufficient_transition_count: int = 100

    # --- Partial non-centring ---
    # Later, random effects are reparameterised only if their coordinates are off centre.
    last_reparameterization_iteration: int = 100
    # Draws at which the effects' likelihood is measured. Each takes several gradients.
    reparameterization_draw_count: int = 4
    # Draws that are re-evaluated in the new coordinates, for the metric. Each takes a gradient.
    reevaluated_draws_per_coordinate: int = 3
    min_reevaluated_draw_count: int = 40
    max_reevaluated_draw_count: int = 200

    # --- Slice sampling beside NUTS ---
    # Autocorrelations are judged only on a long window under the final metric.
    autocorrelation_check_iteration: int = 800
    # Above this lag-1 autocorrelation, a small block gets slice steps along every axis.
    max_small_block_autocorrelation: float = 0.8
    # Above this one, a coordinate of a large block, typically a scale, may get slice steps.
    max_large_block_autocorrelation: float = 0.45
    # If more coordinates than this are slow, updating them one by one does not help.
    max_slow_coordinate_count: int = 3
    # Initial widths in standard deviations, close to the typical length of a normal slice.
    slow_coordinate_width: float = 3.0
    fitted_axis_width: float = 3.5
    # Occasional slice steps, to enter and leave long tails, are spaced as if each cost this much
    # for each coordinate. That is about four times their true cost.
    occasional_slice_cost: float = 20.0

    # --- Fitting independence proposals ---
    # Fits to gradients: after the initial optimisation, and after early reparameterisations.
    gradient_fit_iterations: tuple[int, ...] = (0, 25, 100)
    # A large model may still be far from the typical set then, so a fit that failed is repeated.
    # That needs a density with this many operands, and NUTS transitions of this many evaluations,
    # beside which the fit and its trial cost little.
    late_gradient_fit_iterations: tuple[int, ...] = (200, 400)
    min_late_fit_operand_count: int = 100_000
    min_late_fit_transition_cost: float = 90.0
    # Fits to draws need hundreds of them, and are judged after one more window.
    first_draw_fit_iteration: int = 200
    first_draw_fit_selection_iteration: int = 400
    max_draw_history_length: int = 1000
    # Fewer draws for each coordinate give too noisy a covariance.
    min_draws_per_coordinate: int = 4
    # Expected Cauchy coordinates in a proposal. A fit to gradients has passed a test of its tails,
    # whereas a fit to draws may be of a skewed posterior.
    gradient_fit_cauchy_count: float = 0.15
    draw_fit_cauchy_count: float = 0.35
    # The proposal covers √size plus this many standard deviations, nearly all of a normal's mass.
    proposal_radius_margin: float = 2.5

    # --- Selecting independence proposals ---
    # Autocorrelation times, in proposals. Below the first, a fit is kept. Above the second, the
    # estimate for a fit to gradients rests on rare long holding times and is unreliable.
    good_autocorrelation_time: float = 2.5
    max_autocorrelation_time: float = 4.0
    # Fewer proposals than this give no estimate of it.
    min_proposal_count_for_estimate: int = 40
    # The slowest of many groups is slow partly by chance, so its time is divided by this.
    slowest_group_time_divisor: float = 4.0
    # Drawing a coordinate and computing its proposal density, in operands; and a limit on that in
    # evaluations, since even a tiny program has a fixed overhead.
    coordinate_operand_count: int = 60
    max_coordinate_cost: float = 0.125
    # Proposals in each iteration of a trial: a count for a fit to gradients, and for a fit to
    # draws one for each so many evaluations by the other kernels.
    gradient_fit_trial_count: int = 4
    evaluations_per_trial_proposal: float = 6.0
    # During the first trial NUTS runs once in the window, so a good fit avoids most of its cost.
    first_trial_nuts_period: int = 12
    # The autocorrelation time is rounded up from this fraction, as one more proposal gains little.
    proposal_count_rounding: float = 0.4
    # The time of a poor fit is underestimated, so cheap SIMD proposals get this multiple of it.
    poor_fit_proposal_ratio: float = 2.0
    max_proposal_count: int = 60
    # Once selected, proposals get this multiple of the other kernels' work. The periods are bounded
    # so that those kernels still explore the tails, more often where the fit is untested there.
    gradient_fit_work_ratio: float = 6.0
    draw_fit_work_ratio: float = 3.0
    max_gradient_fit_period: int = 200
    max_draw_fit_period: int = 40

    # --- Mixture proposals ---
    # Above this autocorrelation time, a mixture repays the few milliseconds that its fit takes.
    min_replaced_autocorrelation_time: float = 3.0
    # The fit has rounds of this many weighted draws. It ends early at the given time.
    max_mixture_round_count: int = 8
    mixture_sample_size: int = 800
    good_mixture_autocorrelation_time: float = 1.8
    # From that many draws, a longer time than this is underestimated.
    max_mixture_autocorrelation_time: float = 20.0
    # Proposals in each iteration, for each unit of that time.
    mixture_proposal_ratio: float = 1.5
    # Restricted slice steps start where a move by proposals costs this much for each coordinate.
    restricted_slice_cost: float = 1.0
    # Restricted slice steps explore the tails, so the other kernels get a small part of the work.
    mixture_work_ratio: float = 6.0

    def find_window_end(self, iteration: int) -> int:
        """Return the first iteration from `iteration` onwards at which a window ends."""
        end = self.first_window_length
        while int(end) < iteration:
            end *= 2
        return int(end) if iteration else 0


DEFAULT_ADAPTATION_CONFIG = AdaptationConfig()
