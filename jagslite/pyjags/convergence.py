"""Diagnostics of a dict of draws, and the stopping criteria of `sample_until`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jagslite.pyjags.chain_utilities import Samples, select_variables
from jagslite.results.diagnostics import Diagnostics, compute_diagnostics


@dataclass(frozen=True, eq=False)
class SamplingState:
    """The draws after a chunk of `Model.iter_sample`.

    Attributes
    ----------
    samples : dict of str to ndarray
        All draws so far.
    iteration : int
        The number of iterations so far.
    """

    samples: Samples
    iteration: int

    @cached_property
    def _diagnostics(self) -> dict[str, Diagnostics]:
        """The diagnostics of the elements that vary, for each variable that has any."""
        diagnostics = {}
        for name, values in self.samples.items():
            draws = np.ma.filled(values, np.nan).reshape(-1, *values.shape[-2:]).swapaxes(1, 2)
            is_varying = np.ptp(draws, axis=(1, 2)) > 0
            if is_varying.any():
                diagnostics[name] = compute_diagnostics(draws[is_varying])
        return diagnostics

    @property
    def ess(self) -> dict[str, float]:
        """The minimum bulk ESS of each variable that is not constant."""
        return {name: float(each.ess_bulk.min()) for name, each in self._diagnostics.items()}

    @property
    def rhat(self) -> dict[str, float]:
        """The maximum R-hat of each variable that is not constant."""
        return {name: float(each.r_hat.max()) for name, each in self._diagnostics.items()}


def _check_thresholds(
    samples: Samples,
    names: Sequence[str] | None,
    verbose: bool,
    min_ess: float = 0.0,
    max_deviation: float = np.inf,
) -> bool:
    """Return whether both thresholds are met, which they are not if no variable varies."""
    state = SamplingState(select_variables(samples, names), 0)
    ess = np.min([*state.ess.values()] or np.nan)
    deviation = np.max([abs(rhat - 1.0) for rhat in state.rhat.values()] or np.nan)
    if verbose:
        print(f"minimum ess = {ess:g}\nmaximum rhat deviation = {deviation:g}")
    return bool(ess >= min_ess and deviation <= max_deviation)


@dataclass(frozen=True)
class EffectiveSampleSizeCriterion:
    """A criterion for `sample_until` that requires a minimum ESS.

    Parameters
    ----------
    minimum_ess : float
        The bulk ESS that each element must reach, unless it is constant.
    variable_names : sequence of str, optional
        The variables to check. All by default.
    """

    minimum_ess: float
    variable_names: Sequence[str] | None = None

    def __call__(self, samples: Samples, verbose: bool = False) -> bool:
        return _check_thresholds(samples, self.variable_names, verbose, self.minimum_ess)


@dataclass(frozen=True)
class RHatDeviationCriterion:
    """A criterion for `sample_until` that requires R-hat to be near 1.

    Parameters
    ----------
    maximum_rhat_deviation : float
        The permitted distance from 1 of each variable's maximum R-hat.
    variable_names : sequence of str, optional
        The variables to check. All by default.
    """

    maximum_rhat_deviation: float
    variable_names: Sequence[str] | None = None

    def __call__(self, samples: Samples, verbose: bool = False) -> bool:
        return _check_thresholds(
            samples, self.variable_names, verbose, max_deviation=self.maximum_rhat_deviation
        )


@dataclass(frozen=True)
class EffectiveSampleSizeAndRHatCriterion:
    """A criterion for `sample_until` that requires both a minimum ESS and R-hat near 1.

    Parameters
    ----------
    minimum_ess : float
        The bulk ESS that each element must reach, unless it is constant.
    maximum_rhat_deviation : float
        The permitted distance from 1 of each variable's maximum R-hat.
    variable_names : sequence of str, optional
        The variables to check. All by default.
    """

    minimum_ess: float
    maximum_rhat_deviation: float
    variable_names: Sequence[str] | None = None

    def __call__(self, samples: Samples, verbose: bool = False) -> bool:
        return _check_thresholds(
            samples, self.variable_names, verbose, self.minimum_ess, self.maximum_rhat_deviation
        )
