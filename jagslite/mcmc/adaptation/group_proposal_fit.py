"""Fitting the change of variables of `grouped_metropolis` from gradients.

1. With the shared coordinates θ fixed at θ₀, fit a Gaussian approximation to every group.
2. Differentiate the groups' centres and log scales with respect to θ, by finite differences.
3. Fit a Gaussian approximation to θ, with the effects moving as those derivatives prescribe.
"""

from collections.abc import Callable

import numpy as np

from jagslite.jit.pointers import Floats
from jagslite.mcmc.grouped_metropolis import GroupedMetropolisState
from jagslite.numerics.gaussian_approximation import (
    GaussianBatch,
    fit_gaussian,
    fit_gaussian_batch,
    refine_gaussian_batch,
)

_FINITE_DIFFERENCE_STEP = 1e-3  # in standard deviations


def fit_group_proposals(
    state: GroupedMetropolisState,
    compute_gradient: Callable[[Floats], Floats],
    position: Floats,
    scales: Floats,
) -> GaussianBatch | None:
    """Set `state.parameters.groups` from a fit near `position`, and return the fit of θ.

    `scales` are approximate standard deviations. If a fit fails, returns None and changes nothing.
    """
    members, shared = state.groups.member_indices, state.groups.shared_indices
    origin = position[shared]

    def compute_joint_gradient(theta: Floats, effects: Floats) -> Floats:
        u = np.empty_like(position)
        u[shared], u[members] = theta, effects.reshape(members.shape)
        return compute_gradient(u)

    def condition_gradient(theta: Floats) -> Callable[[Floats], Floats]:
        return lambda effects: compute_joint_gradient(theta, effects)[members]

    def refit_groups(theta: Floats, fit: GaussianBatch) -> Floats:
        """Return centres and log scales. One refinement moves the centres, the next the scales."""
        for _ in range(2):
            fit = refine_gaussian_batch(condition_gradient(theta), fit)
        return np.stack([fit.centers.ravel(), np.log(fit.scales).ravel()])

    initial_fit = GaussianBatch.from_scales(position[members], scales[members])
    group_fit = fit_gaussian_batch(condition_gradient(origin), initial_fit)
    if group_fit is None:
        return None
    baseline, steps = refit_groups(origin, group_fit), _FINITE_DIFFERENCE_STEP * scales[shared]
    differences = [refit_groups(origin + step, group_fit) - baseline for step in np.diag(steps)]
    center_jacobian, log_scale_jacobian = (
        np.reshape(differences, (len(shared), *baseline.shape)).swapaxes(0, 1) / steps[:, None]
    )
    centers, residuals = group_fit.centers, (position[members] - group_fit.centers).ravel()

    def compute_shared_gradient(theta: Floats) -> Floats:
        """Return the total derivative with every z fixed, including that of the log Jacobian."""
        deviations = np.exp((theta - origin) @ log_scale_jacobian) * residuals
        effects = centers.ravel() + (theta - origin) @ center_jacobian + deviations
        gradient = compute_joint_gradient(theta, effects)
        effect_gradient = gradient[members].ravel()
        return np.asarray(
            gradient[shared]
            + center_jacobian @ effect_gradient
            + log_scale_jacobian @ (effect_gradient * deviations + 1)
        )

    shared_fit: GaussianBatch | None = GaussianBatch.from_scales(origin[None], origin[None])
    if len(shared):
        shared_fit = fit_gaussian(compute_shared_gradient, origin, scales[shared])
    if shared_fit:
        shift, cholesky_factor = shared_fit.centers[0] - origin, shared_fit.cholesky_factors[0]
        groups, scale_factors = state.parameters.groups, np.exp(shift @ log_scale_jacobian)
        groups.centers[:] = centers + (shift @ center_jacobian).reshape(members.shape)
        groups.cholesky_factors[:] = group_fit.cholesky_factors * scale_factors.reshape(
            *members.shape, 1
        )
        groups.location_coefficients[:] = cholesky_factor.T @ center_jacobian
        groups.log_scale_coefficients[:] = cholesky_factor.T @ log_scale_jacobian
    return shared_fit
