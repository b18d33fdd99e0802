"""Adaptation of independence proposals: fitting them, running trials and measuring their cost.

The proposal for an expensive density is fitted to gradients, early in warm-up. That for a small
block is otherwise fitted to draws, which suits skewed posteriors better but needs hundreds of them.
If that fit is poor too, a mixture replaces it at the end of warm-up.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, cast_to_floats
from jagslite.jit.random_streams import ADAPTING, STATE
from jagslite.mcmc.adaptation.config import AdaptationConfig
from jagslite.mcmc.adaptation.group_proposal_fit import fit_group_proposals
from jagslite.mcmc.adaptation.history import History, allocate_history, append_row, get_latest_rows
from jagslite.mcmc.adaptation.mixture_fit import fit_mixture_proposal
from jagslite.mcmc.adaptation.nuts_adaptation import NutsAdaptation
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.grouped_metropolis import GroupedMetropolisState
from jagslite.mcmc.independence import ProposalState, estimate_autocorrelation_time
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar
from jagslite.mcmc.mixture_proposals import MixtureProposalState
from jagslite.mcmc.tail_transform import fit_tail_transform
from jagslite.numerics.gaussian_approximation import GaussianBatch, fit_gaussian

_RELATIVE_RIDGE = 1e-9  # added to the variances of the draws
_MIN_CAUCHY_DIVISOR = 4  # bounds the Cauchy weight of a proposal with very few coordinates


class ProposalWarmup(NamedTuple):
    is_fitted: Ints
    is_gradient_fit: Ints  # the latest fit was to gradients rather than to draws
    autocorrelation_time: Floats  # proposals for each independent draw
    history: History  # of the chain's positions


@native_function
def _record_position(context: Ints, state_indices: Ints, history: History) -> int:
    if context[ADAPTING]:
        state, row = cast_to_floats(context[STATE]), append_row(history)
        for i in range(history.row_size):
            row[i] = state[state_indices[i]]
    return 0


class ProposalAdaptation:
    """Adapts `proposals` for one chain. The steps of `state` must follow theirs."""

    def __init__(
        self,
        context: KernelContext,
        proposals: ProposalState,
        mixture: MixtureProposalState | None,
        density: DensityProgram,
        config: AdaptationConfig,
    ) -> None:
        self.proposal, self._proposals, self._config = proposals.proposal, proposals, config
        self._mixture, self._context = mixture, context
        self._grouped = proposals if isinstance(proposals, GroupedMetropolisState) else None
        self._size, self._fits_draws = (
            density.size,
            density.size <= config.max_dense_covariance_size,
        )
        capacity = config.max_draw_history_length if self._fits_draws else 0
        self.warmup = ProposalWarmup(
            is_fitted=allocate_scalar(False),
            is_gradient_fit=allocate_scalar(False),
            autocorrelation_time=allocate_scalar(math.inf),
            history=allocate_history(capacity, density.size),
        )
        step = _record_position.bind(
            context.chain.buffer, density.state_indices, self.warmup.history
        )
        self.state = KernelState([step] if self._fits_draws else [], warmup=self.warmup)
        drawing_cost = min(
            config.max_coordinate_cost * density.size,
            config.coordinate_operand_count * density.size / max(density.program.operand_count, 1),
        )
        is_large = density.program.operand_count >= config.min_late_fit_operand_count
        self._late_fit_iterations = config.late_gradient_fit_iterations if is_large else ()
        self.evaluation_cost = proposals.evaluation_cost
        self.proposal_cost = self.evaluation_cost + drawing_cost  # in evaluations

    @property
    def is_fitted(self) -> bool:
        return bool(self.warmup.is_fitted[0])

    @property
    def is_gradient_fit(self) -> bool:
        return bool(self.warmup.is_gradient_fit[0])

    @property
    def autocorrelation_time(self) -> float:
        return float(self.warmup.autocorrelation_time[0])

    @property
    def _has_good_fit(self) -> bool:
        return self.is_fitted and self.autocorrelation_time < self._config.good_autocorrelation_time

    def end_window(self) -> None:
        """Estimate the autocorrelation time from all the proposals since the last fit."""
        config, holding_times = self._config, self._proposals.holding_times
        self._proposals.invalidate_cache()
        if (
            holding_times.current[0] + holding_times.total[0]
            >= config.min_proposal_count_for_estimate
        ):
            time = estimate_autocorrelation_time(holding_times)
            if self._grouped:
                group_time = estimate_autocorrelation_time(self._grouped.warmup.groups)
                time = max(time, group_time / config.slowest_group_time_divisor)
            self.warmup.autocorrelation_time[0] = time

    def fit_to_gradients(
        self, nuts: NutsAdaptation, window: AdaptationWindow, is_reparameterized: bool
    ) -> None:
        """Refit the proposal if a fit is due. If NUTS has few draws, it gets its metric from it."""
        config = self._config
        if is_reparameterized:
            self.warmup.is_fitted[0] = False
        if window.is_final or self._has_good_fit:
            return
        if self.is_fitted and self.is_gradient_fit and nuts.has_insufficient_draws:
            nuts.set_metric(*self._compute_covariance_factors())  # NUTS may soon take over again
        is_usable = (
            self.is_gradient_fit and self.autocorrelation_time < config.max_autocorrelation_time
        )
        is_retry = (
            not is_usable
            and window.iteration in self._late_fit_iterations
            and nuts.transition_cost >= config.min_late_fit_transition_cost
        )
        is_due = window.iteration in config.gradient_fit_iterations
        if not (is_due or is_retry or (is_reparameterized and is_usable)):
            return
        nuts.run_prologue()
        arguments = nuts.compute_gradient, nuts.position, nuts.metric.scales
        grouped = self._grouped
        fit = fit_group_proposals(grouped, *arguments) if grouped else fit_gaussian(*arguments)
        if fit:
            self._set_proposal(fit.centers[0], fit.cholesky_factors[0], is_gradient_fit=True)
            if nuts.has_insufficient_draws:
                nuts.set_metric(*self._compute_covariance_factors())

    def fit_to_draws(self, window: AdaptationWindow) -> None:
        """Fit the proposal to the later draws, unless it has a good fit to gradients."""
        config, iteration = self._config, window.iteration
        if not self._fits_draws:
            return
        if self._has_good_fit and (self.is_gradient_fit or window.is_final):
            return
        if (draws := self._select_draws(iteration)) is None:
            return
        tails = None
        if iteration >= config.first_draw_fit_iteration:  # earlier fits give only slice axes
            tails, draws = fit_tail_transform(draws)
        center = draws.sum(axis=0) / len(draws)
        deviations = draws - center
        covariance = deviations.T @ deviations / len(draws)
        covariance.flat[:: self._size + 1] *= 1 + _RELATIVE_RIDGE
        try:
            factor = np.linalg.cholesky(covariance)
        except np.linalg.LinAlgError:
            return
        if np.isfinite(factor).all():
            self._set_proposal(center, factor, is_gradient_fit=False)
            if tails:
                self.proposal.tails.knots[:], self.proposal.tails.coefficients[:] = tails

    def update_proposal_count(self, window: AdaptationWindow, base_cost: float) -> bool:
        """Set the number of proposals in each iteration of the next window.

        Returns whether they are selected, because an independent draw costs them less than
        `base_cost` evaluations. Otherwise their number is 0, or that of a trial.
        """
        config, time = self._config, self.autocorrelation_time
        count, is_selected = 0, self.is_fitted and time * self.proposal_cost < base_cost
        allows_trial = self.is_fitted and not window.is_final
        if self.is_gradient_fit:
            is_selected &= time < config.max_autocorrelation_time
            holding_times = self._proposals.holding_times
            is_untested = not holding_times.total[0]
            is_due = window.iteration in config.gradient_fit_iterations or (
                window.iteration in self._late_fit_iterations and not holding_times.current[0]
            )
            if is_selected:
                count = math.ceil(time - config.proposal_count_rounding)
            elif allows_trial and is_untested and is_due:
                count = config.gradient_fit_trial_count
        else:
            is_selected &= window.iteration >= config.first_draw_fit_selection_iteration
            if is_selected:
                if time > config.good_autocorrelation_time:
                    time *= min(config.poor_fit_proposal_ratio, 1 / self.evaluation_cost)
                count = min(math.ceil(time), config.max_proposal_count)
            elif allows_trial and window.iteration >= config.first_draw_fit_iteration:
                count = math.ceil(base_cost / config.evaluations_per_trial_proposal)
        self.proposal.proposal_count[0] = count
        return is_selected

    def select_mixture(self, window: AdaptationWindow, base_cost: float) -> float | None:
        """At the end of warm-up, replace poor proposals by a mixture if that is cheaper.

        Returns the cost of its proposals in each iteration, or None if it is not selected.
        """
        config = self._config
        if not (
            self._mixture
            and window.is_final
            and window.iteration >= config.first_draw_fit_selection_iteration
            and self.autocorrelation_time > config.min_replaced_autocorrelation_time
            and (draws := self._select_draws(window.iteration)) is not None
        ):
            return None
        rng = np.random.default_rng([self._context.chain.key % 2**63, window.iteration])
        if not (quality := fit_mixture_proposal(self._mixture, draws, rng, config)):
            return None
        count = math.ceil(config.mixture_proposal_ratio * quality.autocorrelation_time)
        if (
            quality.autocorrelation_time > config.max_mixture_autocorrelation_time
            or count * self.proposal_cost > base_cost
        ):
            return None
        parameters, self._context.has_replaced_kernel = self._mixture.parameters, True
        self.proposal.proposal_count[0], parameters.proposal_count[0] = 0, count
        slice_cost = config.restricted_slice_cost * self._size / self.proposal_cost
        parameters.log_threshold[0] = quality.log_mean_weight + math.log(max(count, slice_cost))
        self._mixture.apply_parameters()
        return count * self.proposal_cost

    def _select_draws(self, iteration: int) -> Floats | None:
        """Return the later draws of warm-up, or None if they are too few for a covariance."""
        config = self._config
        max_count = max(iteration // 2, iteration - config.first_draw_fit_iteration)
        draws = get_latest_rows(self.warmup.history, max_count)
        return draws if len(draws) >= config.min_draws_per_coordinate * (self._size + 1) else None

    def _set_proposal(self, center: Floats, cholesky_factor: Floats, is_gradient_fit: bool) -> None:
        config, proposal = self._config, self.proposal
        proposal.center[:], proposal.cholesky_factor[:] = center, cholesky_factor
        proposal.tails.coefficients[:] = 0
        cauchy_count = (
            config.gradient_fit_cauchy_count if is_gradient_fit else config.draw_fit_cauchy_count
        )
        proposal.cauchy_weight[0] = cauchy_count / max(proposal.size, _MIN_CAUCHY_DIVISOR)
        self.warmup.is_fitted[0], self.warmup.is_gradient_fit[0] = True, is_gradient_fit
        for holding_times in self._proposals.collect_warmup_arrays().values():
            holding_times[:] = 0

    def _compute_covariance_factors(self) -> tuple[Floats, Floats]:
        """Return F and s such that the proposal's covariance is about FFᵀ + diag(s²)."""
        noise_scales = np.zeros(self._size)
        if not self._grouped:
            return self.proposal.cholesky_factor, noise_scales
        indices, groups = self._grouped.groups, self._grouped.parameters.groups
        factor = np.zeros((self._size, self.proposal.size))
        factor[indices.shared_indices] = self.proposal.cholesky_factor
        factor[indices.member_indices.ravel()] = groups.location_coefficients.T
        group_fit = GaussianBatch(groups.centers, groups.cholesky_factors)
        noise_scales[indices.member_indices] = group_fit.scales
        return factor, noise_scales
