"""Independence proposals that are fitted to gradients: joint, or for each group of effects."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.jit.compilation import jit_helper
from jagslite.mcmc import effect_groups, grouped_metropolis, restricted_nuts
from jagslite.mcmc.adaptation import proposal_adaptation
from jagslite.mcmc.grouped_metropolis import GroupedMetropolisState
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_poisson_log_density,
    define_case,
    inject_density_error,
    patch_return_value,
)

GROUP_COUNT = 18
_rng = np.random.default_rng(5)
TIMES = np.linspace(-1, 1, 4)
_levels, _slopes = _rng.normal([[[0.8]], [[0]]], 0.6, (2, GROUP_COUNT, 1))
COUNTS = _rng.poisson(np.exp(_levels + _slopes * TIMES))


@pytest.fixture
def expensive_density(configure_adaptation):
    """Treat a small test model as expensive. Selection still depends on measured acceptance."""
    configure_adaptation(min_expensive_operand_count=0)


@pytest.fixture
def forced_proposals(expensive_density, monkeypatch):
    """Select even a poor proposal, so that any error in its kernel affects the draws."""
    monkeypatch.setattr(proposal_adaptation, "estimate_autocorrelation_time", lambda _: 1.0)


def is_gradient_fit_selected(state):
    return state.adaptation.proposals.is_gradient_fit and (
        state.children["nuts"].parameters.period[0] > 1
        and state.children["proposals"].proposal.proposal_count[0] > 0
    )


def assert_proposals_match_reference(case, block_states):
    assert_posterior_matches(case)
    assert [is_gradient_fit_selected(state) for state in block_states] == [True, True]
    assert min(s.children["proposals"].holding_times.total[0] for s in block_states) > case.draws


@define_case(
    "a ~ dnorm(0, 1) b ~ dgamma(8, 8) for (j in 1:4) { y[j] ~ dpois(exp(a) * b^t[j]) }",
    {"a": "NUTS"},
    draws=20_000,
    y=COUNTS[0],
    t=TIMES,
)
def skewed(rng):
    a, b = (
        rng.normal(size=(REFERENCE_DRAW_COUNT, 1)),
        rng.gamma(8, 1 / 8, (REFERENCE_DRAW_COUNT, 1)),
    )
    return compute_poisson_log_density(COUNTS[0], np.exp(a) * b**TIMES), {"a": a, "b": b}


def sample_mixed_model(rng, slope_sd):
    """Sum the effects over a grid, apart from those of the first group, which are drawn."""
    size = REFERENCE_DRAW_COUNT // 10
    proposal = stats.multivariate_t([0.9, -0.4], np.diag([0.04, 0.06]), df=8)
    theta = proposal.rvs(size, rng)
    m, log_sd = theta.T[:, :, None]
    log_weights = stats.norm.logpdf(theta, [0, -0.5], [1, 0.3]).sum(axis=1) - proposal.logpdf(theta)
    levels, slopes = np.linspace(-4, 4, 161), np.linspace(-5, 5, 61) * slope_sd
    eta = levels[:, None, None] + slopes[:, None] * TIMES
    likelihood = np.exp(eta @ COUNTS.T - np.exp(eta).sum(axis=2, keepdims=True))
    likelihood *= stats.norm.pdf(np.linspace(-5, 5, 61))[:, None]  # (level, slope, group)
    prior = stats.norm.pdf(levels, m, np.exp(log_sd))
    log_weights += np.log(prior @ likelihood.sum(axis=1)).sum(axis=1)
    first = prior * likelihood[:, :, 0].sum(axis=1)
    level = levels[(np.log(first) + rng.gumbel(size=first.shape)).argmax(axis=1)]
    return log_weights, {"m": m, "log_sd": log_sd, "x[1]": level}


def build_mixed_model(predictor, extra_priors=""):
    return f"""m ~ dnorm(0, 1) log_sd ~ dnorm(-0.5, 1 / 0.09) for (i in 1:18) {{
      x[i] ~ dnorm(m, exp(-2 * log_sd)) {extra_priors}
      for (j in 1:4) {{ y[i,j] ~ dpois(exp({predictor})) }} }}"""


@define_case(build_mixed_model("x[i] + 0 * t[j]"), {"x": "NUTS"}, draws=10_000, y=COUNTS, t=TIMES)
def intercepts(rng):
    return sample_mixed_model(rng, 0.0)


@define_case(
    build_mixed_model("x[i] + s[i] * t[j]", "s[i] ~ dnorm(0, 4)"),
    {"x": "NUTS", "s": "NUTS"},
    draws=10_000,
    y=COUNTS,
    t=TIMES,
)
def lines(rng):
    return sample_mixed_model(rng, 0.5)


@pytest.mark.parametrize(("case", "group_size"), [(intercepts, 1), (lines, 2)])
def test_grouped_proposals_match_reference(case, group_size, expensive_density, block_states):
    assert_proposals_match_reference(case, block_states)
    groups = block_states[0].children["proposals"].groups
    assert groups.member_indices.shape == (GROUP_COUNT, group_size)


def test_joint_proposal_matches_reference(expensive_density, block_states):
    assert_proposals_match_reference(skewed, block_states)


@pytest.mark.parametrize(("scale", "is_selected"), [(0.6, True), (0.0, False)])
def test_default_policy_selects_proposals_only_if_they_fit(scale, is_selected, block_states):
    """Effects that the data identify are nearly normal. Two that enter as a product are not."""
    rng = np.random.default_rng(1)
    times = np.linspace(-1, 1, 12)
    counts = rng.poisson(np.exp(1.5 + rng.normal(0, scale, (100, 1)) + 0 * times))
    predictor = "x[i] + b * t[j]" if is_selected else "m + x[i] * s[i] * t[j] * 30"
    text = f"""model {{ m ~ dnorm(0, 1) b ~ dnorm(0, 1) sd ~ dunif(0.3, 2) for (i in 1:100) {{
      x[i] ~ dnorm({"m" if is_selected else 0}, 1 / sd^2) s[i] ~ dnorm(0, 1)
      for (j in 1:12) {{ y[i,j] ~ dpois(exp({predictor})) }} }} }}"""
    model = jagslite.Model(text, {"y": counts, "t": times}, chains=1, seed=1, progress=False)
    model.update(200)
    (state,) = block_states
    assert isinstance(state.children["proposals"], GroupedMetropolisState)
    assert is_gradient_fit_selected(state) == is_selected


@pytest.fixture
def distorted_fit(forced_proposals, monkeypatch):
    """Make the groups' scales grow with the shared coordinates, so that the Jacobian matters."""
    fit_group_proposals = proposal_adaptation.fit_group_proposals

    def fit_and_distort(state, *arguments):
        fit = fit_group_proposals(state, *arguments)
        state.parameters.groups.log_scale_coefficients[:] += 0.04
        return fit

    monkeypatch.setattr(proposal_adaptation, "fit_group_proposals", fit_and_distort)


def test_distorted_fit_matches_reference(distorted_fit, block_states):
    assert_proposals_match_reference(lines, block_states)


def test_missing_jacobian_is_detected(distorted_fit, recompile_step):
    def drop_jacobian(compute_locations):
        @jit_helper
        def compute_without_jacobian(groups, shared_count, point):
            return 0.0 * compute_locations(groups, shared_count, point)

        return compute_without_jacobian

    recompile_step(
        grouped_metropolis, "_step_grouped", _compute_locations_and_log_scales=drop_jacobian
    )
    assert_posterior_differs(lines)


def test_tempered_group_densities_are_detected(forced_proposals, monkeypatch):
    strip_mining = SimpleNamespace(split_into_strips=effect_groups.strip_mining.split_into_strips)
    monkeypatch.setattr(effect_groups, "strip_mining", strip_mining)
    inject_density_error(monkeypatch, strip_mining, "split_into_strips", 0)
    assert_posterior_differs(intercepts)


@pytest.mark.parametrize(
    "predictor",
    [
        "x[i] + x[1 + i %% 18] * t[j]",  # a cycle
        "x[i] - mean(x) + t[j]",
        "x[i] + (i == 1) * x[2] * t[j]",  # groups of two sizes
    ],
)
def test_dependent_effects_are_not_grouped(predictor, expensive_density, block_states):
    replace(intercepts, text=build_mixed_model(predictor)).build_model()
    proposals = [state.children["proposals"] for state in block_states]
    assert [isinstance(state, GroupedMetropolisState) for state in proposals] == [False, False]


def test_inconsistent_joint_proposal_is_detected(forced_proposals, block_states, monkeypatch):
    def set_invalid_weights(_):
        for state in block_states:
            state.children["proposals"].proposal.cauchy_weight[0] = 1.5

    adaptation_class = proposal_adaptation.ProposalAdaptation
    patch_return_value(monkeypatch, adaptation_class, "_set_proposal", set_invalid_weights)
    assert_posterior_differs(skewed)


@pytest.fixture
def unit_radius(expensive_density, configure_adaptation):
    configure_adaptation(proposal_radius_margin=1 - np.sqrt(2))


def test_restricted_nuts_matches_reference(unit_radius, block_states):
    assert_proposals_match_reference(skewed, block_states)


def test_restricted_nuts_without_rejection_is_detected(unit_radius, recompile_step):
    @jit_helper
    def skip_copy(source, destination, count):
        pass

    recompile_step(restricted_nuts, "_step_restricted", copy_values=lambda _: skip_copy)
    assert_posterior_differs(skewed)


def test_initial_optimization_keeps_a_scale_away_from_zero(expensive_density):
    """The density of these centred effects grows without bound as their scale shrinks."""
    text = """model { scale ~ dexp(1)
      for (i in 1:30) { x[i] ~ dlogis(5, 1 / scale) y[i] ~ dpois(exp(x[i] - 5)) } }"""
    model = jagslite.Model(text, {"y": np.ones(30)}, chains=16, seed=1)
    model.update(1)
    assert model.sample(1, "scale", check=False)["scale"].min() > np.exp(-17)
