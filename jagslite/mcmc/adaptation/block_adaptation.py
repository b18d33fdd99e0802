"""The policy that decides how often each kernel of a block runs.

NUTS is the base kernel, or slice sampling if the density has no gradient. Slice sampling joins NUTS
if that diverges or mixes slowly. If independence proposals prove cheaper than the base kernels,
they run in every iteration, and the base kernels run periodically.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints
from jagslite.mcmc.adaptation.config import AdaptationConfig
from jagslite.mcmc.adaptation.nuts_adaptation import NutsAdaptation
from jagslite.mcmc.adaptation.proposal_adaptation import ProposalAdaptation
from jagslite.mcmc.composite import PeriodicState
from jagslite.mcmc.kernel import AdaptationWindow, allocate_scalar
from jagslite.mcmc.slice import SliceState


class BlockWarmup(NamedTuple):
    needs_slice: Ints  # slice sampling is one of the base kernels


class BlockAdaptation:
    """The `Adaptation` of one chain's block."""

    def __init__(
        self,
        nuts: NutsAdaptation | None,
        periodic_nuts: PeriodicState | None,
        slice_state: SliceState,
        periodic_slice: PeriodicState,
        proposals: ProposalAdaptation | None,
        fits_gradients: bool,
        config: AdaptationConfig,
    ) -> None:
        self.nuts, self._periodic_nuts, self.proposals = nuts, periodic_nuts, proposals
        self._slice, self._slice_period = slice_state, periodic_slice.parameters.period
        self._fits_gradients, self._config = fits_gradients, config
        self._is_small = slice_state.parameters.uses_axes
        self.warmup = BlockWarmup(needs_slice=allocate_scalar(nuts is None))

    def update_parameters(self, window: AdaptationWindow) -> None:
        with contextlib.nullcontext() if self._is_small else blas.limit_to_one_thread():
            if window.iteration:
                self._end_window(window)
            elif self.nuts and not window.is_final:
                self._start_warmup(self.nuts, window)

    def _start_warmup(self, nuts: NutsAdaptation, window: AdaptationWindow) -> None:
        """Optimise the position. If a proposal fits there, start its trial before NUTS has run."""
        if (
            self._fits_gradients
            or nuts.size > self._config.max_unoptimized_size
            or nuts.metric.scales.min() < self._config.min_unoptimized_scale
        ):
            nuts.optimize_initial_position()
        if self.proposals and self._fits_gradients:
            self._refit_proposals(self.proposals, window, is_reparameterized=False)
            if self.proposals.is_fitted:
                self._update_periods(self.proposals, window, base_cost=math.inf)
                self._set_nuts_period(self._config.first_trial_nuts_period)

    def _end_window(self, window: AdaptationWindow) -> None:
        config, nuts, counters = self._config, self.nuts, self._slice.warmup
        base_cost, is_reparameterized = 0.0, False
        if nuts:
            if nuts.end_window(window):
                self.warmup.needs_slice[0], self._slice_period[0] = True, 1
                if not self._is_small:
                    self._assign_slow_coordinates(nuts.draws, has_diverged=True)
            base_cost = nuts.transition_cost
        if nuts and not window.is_final:
            if (
                window.iteration >= config.autocorrelation_check_iteration
                and nuts.transition_count > config.sufficient_transition_count
            ):
                self._assign_slow_coordinates(nuts.draws)
            is_reparameterized = nuts.update_metric(
                config.small_block_variance_ratio
                if self._is_small
                else config.large_block_variance_ratio
            )
        if self.warmup.needs_slice[0]:
            base_cost += counters.evaluation_count[0] / max(counters.step_count[0], 1)
        if self.proposals:
            self._refit_proposals(self.proposals, window, is_reparameterized)
            self._update_periods(self.proposals, window, max(float(base_cost), 1.0))
        counters.evaluation_count[0] = counters.step_count[0] = 0

    def _assign_slow_coordinates(self, draws: Floats, has_diverged: bool = False) -> None:
        """Add slice steps for the coordinates whose `draws` have a high autocorrelation.

        If NUTS `has_diverged`, the slowest coordinates get them whatever their autocorrelation.
        """
        config, parameters, scales = self._config, self._slice.parameters, draws.std(axis=0)
        autocorrelation = 1 - np.square(np.diff(draws, axis=0)).mean(axis=0) / (2 * scales**2)
        if self._is_small:
            if autocorrelation.max() > config.max_small_block_autocorrelation:
                self.warmup.needs_slice[0] = True
            return
        slowest = np.argsort(-autocorrelation)[: config.max_slow_coordinate_count + 1]
        # A slow coordinate has less than twice the squared jump distance of the slowest one.
        threshold = max(config.max_large_block_autocorrelation, 2 * autocorrelation[slowest[0]] - 1)
        is_slow = autocorrelation[slowest] > threshold
        if has_diverged and scales.all():
            is_slow = np.arange(len(slowest)) < config.max_slow_coordinate_count
        if is_slow.any() and not is_slow.all():
            self._slice_period[0], parameters.direction_count[0] = 1, is_slow.sum()
            parameters.coordinates[:, 0] = slowest[:-1]
            parameters.widths[:] = config.slow_coordinate_width * scales[slowest[:-1]]

    def _refit_proposals(
        self, proposals: ProposalAdaptation, window: AdaptationWindow, is_reparameterized: bool
    ) -> None:
        proposals.end_window()
        if self.nuts and self._fits_gradients:
            proposals.fit_to_gradients(self.nuts, window, is_reparameterized)
        needs_axes = not self.nuts and proposals.proposal.size > 1
        if needs_axes or window.iteration >= self._config.first_draw_fit_iteration:
            proposals.fit_to_draws(window)
        if proposals.is_fitted and self._is_small:
            self._slice.parameters.axes[:] = proposals.proposal.cholesky_factor.T
            self._slice.parameters.widths[:] = self._config.fitted_axis_width

    def _update_periods(
        self, proposals: ProposalAdaptation, window: AdaptationWindow, base_cost: float
    ) -> None:
        """Divide the work between `proposals` and the base kernels, which cost `base_cost`."""
        config, period = self._config, 1
        if proposals.update_proposal_count(window, base_cost):
            count = int(proposals.proposal.proposal_count[0])
            if proposals.is_gradient_fit:
                ratio = (
                    config.gradient_fit_work_ratio * base_cost / (count * proposals.proposal_cost)
                )
                period = math.ceil(min(ratio, config.max_gradient_fit_period))
            else:
                ratio = config.draw_fit_work_ratio * base_cost / (count * proposals.evaluation_cost)
                period = math.ceil(min(ratio, config.max_draw_fit_period))
        if cost := proposals.select_mixture(window, base_cost):
            self._slice.parameters.is_irregular[0] = True
            ratio = config.mixture_work_ratio * base_cost / cost
            period = math.ceil(min(ratio, config.max_draw_fit_period))
        self._set_nuts_period(period)
        if self.warmup.needs_slice[0]:
            self._slice_period[0] = period
        elif (
            self._is_small
            and proposals.is_fitted
            and window.iteration >= config.first_draw_fit_selection_iteration
        ):
            slice_cost = config.occasional_slice_cost * proposals.proposal.size
            self._slice_period[0] = period * math.ceil(slice_cost / base_cost)

    def _set_nuts_period(self, period: int) -> None:
        if self._periodic_nuts:
            self._periodic_nuts.parameters.period[0] = period
