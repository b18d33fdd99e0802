"""The quadratic expansion of a log likelihood, on which `switched_coefficients` builds proposals.

Warm-up first expands at the mode of the model with every coefficient included, and then at the
mean of the effects in each window. The Hessian is a central difference of gradients.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Registers
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints
from jagslite.mcmc.kernel import AdaptationWindow, allocate_scalar
from jagslite.numerics.optimization import maximize_newton

_INITIAL_STEP = 1e-6
_MIN_DRAW_COUNT = 10
_MIN_SWAP_CORRELATION = 0.4
NO_PARTNER = -1


class Expansion(NamedTuple):
    center: Floats  # e₀
    hessian: Floats  # H, the negative Hessian at e₀
    steps: Floats  # a conditional standard deviation of each effect
    partners: Ints  # for each indicator, the one whose effects are most correlated with its own


class ExpansionWarmup(NamedTuple):
    effect_sums: Floats
    draw_count: Ints


class ExpansionAdaptation:
    """`get_slab` returns the mean and the precision of each coefficient's wider prior."""

    def __init__(
        self,
        likelihood: Registers,
        get_slab: Callable[[], tuple[Floats, Floats]],
        owners: Ints,
        indicator_count: int,
    ) -> None:
        size = len(owners)
        self._likelihood, self._get_slab, self._owners = likelihood, get_slab, owners
        self.expansion = Expansion(
            np.zeros(size),
            np.zeros((size, size)),
            np.full(size, _INITIAL_STEP),
            np.full(indicator_count, NO_PARTNER),
        )
        self.warmup = ExpansionWarmup(np.zeros(size), allocate_scalar(0))

    def update_parameters(self, window: AdaptationWindow) -> None:
        effect_sums, draw_count = self.warmup
        self._likelihood.run(self._likelihood.prologue)
        mean, precision = self._get_slab()
        with blas.limit_to_one_thread(), contextlib.suppress(np.linalg.LinAlgError):
            if not window.iteration:
                self._expand_at_mode(mean, precision)
            elif draw_count[0] >= _MIN_DRAW_COUNT:
                self._expand_at(effect_sums / draw_count[0], precision)
            self._select_partners(precision)
        effect_sums[:], draw_count[0] = 0.0, 0

    def _compute_gradient(self, effects: Floats) -> Floats:
        self._likelihood.inputs[:] = effects
        self._likelihood.run(self._likelihood.differentiate)
        return self._likelihood.gradient.copy()

    def _expand_at_mode(self, mean: Floats, precision: Floats) -> None:
        def expand(effects: Floats) -> tuple[float, Callable[[], tuple[Floats, Floats]]]:
            gradient = self._compute_gradient(effects) - precision * (effects - mean)

            def compute_derivatives() -> tuple[Floats, Floats]:
                self._expand_at(effects, precision)
                return gradient, self.expansion.hessian + np.diag(precision)

            log_prior = -0.5 * precision @ np.square(effects - mean)
            return float(self._likelihood.outputs[0] + log_prior), compute_derivatives

        maximize_newton(expand, mean)

    def _expand_at(self, center: Floats, precision: Floats) -> None:
        """Keep the previous expansion if the gradient is not finite near `center`."""
        steps = self.expansion.steps
        differences = [
            self._compute_gradient(center - shift) - self._compute_gradient(center + shift)
            for shift in np.diag(0.5 * steps)
        ]
        hessian = np.array(differences) / steps[:, None]
        scales = (np.abs(np.diag(hessian)) + precision) ** -0.5
        scaled = 0.5 * (hessian + hessian.T) * np.outer(scales, scales)
        if np.isfinite(scaled).all():
            values, vectors = np.linalg.eigh(scaled)
            hessian = (vectors * np.abs(values)) @ vectors.T / np.outer(scales, scales)
            self.expansion.hessian[:] = 0.5 * (hessian + hessian.T)
            self.expansion.center[:], steps[:] = center, scales

    def _select_partners(self, precision: Floats) -> None:
        covariance = np.linalg.inv(self.expansion.hessian + np.diag(precision))
        scales, partners = np.sqrt(np.diag(covariance)), self.expansion.partners
        # The last row and column collect the coefficients that have no indicator.
        largest = np.zeros((len(partners) + 1, len(partners) + 1))
        correlations = np.nan_to_num(np.abs(covariance) / np.outer(scales, scales))
        np.maximum.at(largest, (self._owners[:, None], self._owners), correlations)
        np.fill_diagonal(largest, 0.0)
        largest = largest[:-1, :-1]
        is_correlated = largest.max(axis=1) > _MIN_SWAP_CORRELATION
        partners[:] = np.where(is_correlated, largest.argmax(axis=1), NO_PARTNER)
