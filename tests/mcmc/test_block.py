"""Slice sampling, independence proposals and NUTS, in unconstrained coordinates."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.density import transform
from jagslite.density.transform import Transform
from jagslite.ir.algebra import Terms
from jagslite.jit.compilation import jit_helper
from jagslite.mcmc import block, nuts
from jagslite.mcmc.adaptation import proposal_adaptation
from jagslite.mcmc.adaptation.block_adaptation import BlockAdaptation
from jagslite.mcmc.adaptation.proposal_adaptation import ProposalAdaptation
from jagslite.mcmc.kernel import KernelState
from jagslite.planner.analysis import coloring
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    compute_poisson_log_density,
    define_case,
    inject_density_error,
    patch_arguments,
    patch_return_value,
)

AXES = "slice on learned axes"


@define_case(
    "for (i in 1:3) { x[i] ~ dgamma(2, i) y[i] ~ dnorm(x[i], 1) }", {"x": "NUTS"}, y=[0, 1, 2]
)
def half_lines(rng):
    x = rng.gamma(2, 1 / np.arange(1, 4), (REFERENCE_DRAW_COUNT, 3))
    return compute_normal_log_density([0, 1, 2], x), {"x": x}


@define_case("a ~ dunif(-1, 3) b ~ dnorm(0, 1) T(, 0.5) y ~ dnorm(a * b, 2)", {"a": "NUTS"}, y=-1)
def intervals(rng):
    a, b = rng.uniform(-1, 3, REFERENCE_DRAW_COUNT), rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(-1, a * b, 2) + np.log(b < 0.5), {"a": a, "b": b}


@define_case("x ~ ddirch(c(1, 2, 0.6)) y ~ dnorm(x[1] - x[2], 9)", {"x": "NUTS"}, y=0.3)
def simplex(rng):
    x = rng.dirichlet([1, 2, 0.6], REFERENCE_DRAW_COUNT)
    return compute_normal_log_density(0.3, x[:, 0] - x[:, 1], 9), {"x": x}


R = np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]])


@define_case("W ~ dwish(R, 5) y ~ dnorm(W[1,2] + W[3,3], 0.3)", {"W": "NUTS"}, R=R, y=2)
def matrix(rng):
    w = stats.wishart(5, np.linalg.inv(R)).rvs(REFERENCE_DRAW_COUNT // 4, rng)
    return compute_normal_log_density(2, w[:, 0, 1] + w[:, 2, 2], 0.3), {"W": w}


@define_case(
    """m ~ dnorm(0, 1) log_sd ~ dnorm(-1, 1)
    for (i in 1:4) { x[i] ~ dnorm(m, exp(-2 * log_sd)) y[i] ~ dpois(exp(x[i])) }""",
    {"x": "NUTS"},
    draws=10_000,
    y=[0, 1, 4, 2],
)
def effects(rng):
    m, log_sd = rng.normal([[0], [-1]], 1, (2, REFERENCE_DRAW_COUNT))
    x = rng.normal(m[:, None], np.exp(log_sd[:, None]), (REFERENCE_DRAW_COUNT, 4))
    return compute_poisson_log_density([0, 1, 4, 2], np.exp(x)), {"m": m, "log_sd": log_sd, "x": x}


@define_case(
    """m ~ dnorm(1, 1) log_sd ~ dunif(-60, 0)
    for (i in 1:4) { x[i] ~ dnorm(m, exp(-2 * log_sd)) y[i] ~ dpois(exp(x[i])) }""",
    {"x": "NUTS"},
    y=[3, 1, 4, 2],
)
def scale_below_rounding(rng):
    m, log_sd = rng.normal(1, 1, REFERENCE_DRAW_COUNT), rng.uniform(-60, 0, REFERENCE_DRAW_COUNT)
    x = rng.normal(m[:, None], np.exp(log_sd[:, None]), (REFERENCE_DRAW_COUNT, 4))
    return compute_poisson_log_density([3, 1, 4, 2], np.exp(x)), {"m": m, "log_sd": log_sd}


@define_case(
    """v ~ dnorm(0, 0.4) x[1] ~ dlogis(0, exp(-v)) x[2] ~ dlogis(0, exp(-v))
    y ~ dbern(ilogit(x[1] + x[2]))""",
    {"v": "NUTS", "x": "NUTS"},
    draws=20_000,
    y=1,
)
def funnel(rng):
    v = rng.normal(0, 0.4**-0.5, REFERENCE_DRAW_COUNT)
    return 0, {"v": v}  # by symmetry the datum is independent of v


@define_case("a ~ dnorm(0, 1) b ~ dnorm(0, 1) y ~ dpois(2 - a * a - b * b * b)", {"a": "NUTS"}, y=0)
def constraint(rng):
    a, b = rng.normal(0, 1, (2, REFERENCE_DRAW_COUNT))
    return compute_poisson_log_density(0, 2 - a * a - b**3), {"a": a, "b": b}


@define_case(
    "x[1] ~ dt(0, 1, 9) for (t in 2:20) { x[t] ~ dt(0.8 * x[t-1], 4, 9) } y ~ dt(x[20], 1, 9)",
    {"x": "NUTS"},
    draws=3000,
    y=1,
)
def markov_sequence(rng):
    x = rng.standard_t(9, (REFERENCE_DRAW_COUNT // 4, 20)) * np.r_[1, [0.5] * 19]
    for t in range(1, 20):
        x[:, t] += 0.8 * x[:, t - 1]
    return stats.t.logpdf(1 - x[:, -1], 9), {"x": x}


@define_case("a ~ dnorm(0, 1) b ~ dnorm(a, 9) y ~ dnorm(step(a) + b, 1)", {"a": AXES}, y=1)
def jump(rng):
    a = rng.normal(0, 1, REFERENCE_DRAW_COUNT)
    b = rng.normal(a, 1 / 3)
    return compute_normal_log_density(1, (a >= 0) + b), {"a": a, "b": b}


@define_case("top ~ dgamma(3, 1) x ~ dunif(0, top) y ~ dnorm(x, 2)", {"x": AXES, "top": AXES}, y=2)
def moving_bound(rng):
    top = rng.gamma(3, 1, REFERENCE_DRAW_COUNT)
    x = rng.uniform(0, top)
    return compute_normal_log_density(2, x, 2), {"top": top, "x": x}


@define_case(
    "for (i in 1:2) { n[i] ~ dpois(1.5 * i) y[i] ~ dnorm(n[i], 0.5) }", {"n": AXES}, y=[0, 6]
)
def counts(rng):
    n = rng.poisson([1.5, 3], (REFERENCE_DRAW_COUNT, 2))
    return compute_normal_log_density([0, 6], n, 0.5), {"n": n}


@define_case(
    "for (i in 1:70) { x[i] ~ dlogis(0, 2) } y ~ dlogis(mean(x), 4) m <- mean(x)",
    {},
    draws=700,
    y=1,
)
def coupled(rng):
    x = rng.logistic(0, 0.5, (REFERENCE_DRAW_COUNT // 4, 70))
    return stats.logistic.logpdf(4 - 4 * x.mean(axis=1)), {"m": x.mean(axis=1), "x[1:3]": x[:, :3]}


@define_case(
    """for (i in 1:2) { raw[i] ~ dnorm(0, 1) } cuts <- sort(raw)
    for (i in 1:3) { y[i] ~ dordered.logit(0, cuts) }""",
    {},
    y=[1, 2, 2],
)
def sorted_cuts(rng):
    cuts = np.sort(rng.normal(0, 1, (REFERENCE_DRAW_COUNT, 2)))
    below = special.expit(cuts)
    return np.log(below[:, 0] * np.diff(below)[:, 0] ** 2), {"cuts": cuts}


@define_case(
    """log_sd ~ dnorm(0, 1)  rho ~ dunif(-0.9, 0.9)
    S[1,1] <- 1  S[2,2] <- exp(2 * log_sd)  S[1,2] <- rho * exp(log_sd)  S[2,1] <- S[1,2]
    for (i in 1:2) {
      x[i,1:2] ~ dmnorm(c(0, 1), inverse(S))
      for (j in 1:2) { y[i,j] ~ dbin(ilogit(x[i,j]), 3) }
    }""",
    {"x": "NUTS", "rho": "NUTS"},
    y=[[1, 3], [2, 1]],
)
def vectors(rng):
    log_sd, rho = (
        rng.normal(size=(REFERENCE_DRAW_COUNT, 1)),
        rng.uniform(-0.9, 0.9, (REFERENCE_DRAW_COUNT, 1)),
    )
    first, other = rng.normal(size=(2, REFERENCE_DRAW_COUNT, 2))
    x = np.stack([first, 1 + np.exp(log_sd) * (rho * first + np.sqrt(1 - rho**2) * other)], axis=2)
    log_weights = stats.binom.logpmf([[1, 3], [2, 1]], 3, special.expit(x)).sum(axis=(1, 2))
    return log_weights, {"log_sd": log_sd, "rho": rho}


BATCHED_SLICE = half_lines.with_samplers("gibbs", x="slice")
SLICED = [
    BATCHED_SLICE,
    intervals.with_samplers("gibbs", a="slice", b="slice"),
    simplex.with_samplers("gibbs", x="slice"),
    matrix.with_samplers("gibbs", W="slice"),
    counts.with_samplers({"n": "slice"}, n="slice"),
    coupled.with_samplers("gibbs", x="slice"),
    sorted_cuts.with_samplers("gibbs", raw="slice"),
]
SMOOTH = [
    half_lines,
    intervals,
    simplex,
    matrix,
    effects,
    vectors,
    funnel,
    constraint,
    markov_sequence,
]
NONDIFFERENTIABLE = [jump, moving_bound, counts]
# Another kernel moves the mean, so the effects' coordinates are recomputed in each iteration.
EXTERNAL_MEAN = effects.with_samplers({"m": "slice"}, m="slice", x="NUTS", log_sd="NUTS")


@pytest.fixture
def without_proposals(configure_adaptation):
    configure_adaptation(
        min_proposal_count_for_estimate=10**9, min_replaced_autocorrelation_time=np.inf
    )


@pytest.mark.parametrize(
    "case", [*SLICED, *SMOOTH, *NONDIFFERENTIABLE, EXTERNAL_MEAN, sorted_cuts, scale_below_rounding]
)
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


@pytest.mark.parametrize("case", [*SMOOTH[:-1], *NONDIFFERENTIABLE, EXTERNAL_MEAN])
def test_base_kernel_without_proposals_matches_reference(case, without_proposals):
    assert_posterior_matches(case)


@pytest.mark.parametrize("case", [half_lines, jump, counts])
def test_proposals_fitted_to_draws_are_selected_and_match_reference(case, block_states):
    assert_posterior_matches(replace(case, draws=20_000))
    assert (
        min(state.children["proposals"].holding_times.total[0] for state in block_states) > 10_000
    )


def test_inconsistent_proposal_density_is_detected(block_states, monkeypatch):
    """With a Cauchy weight above 1, the proposal's draws do not follow its density."""

    def set_invalid_weights(_):
        for state in block_states:
            state.children["proposals"].proposal.cauchy_weight[0] = 1.5

    patch_return_value(
        monkeypatch, proposal_adaptation, "estimate_autocorrelation_time", lambda _: 1
    )
    patch_return_value(monkeypatch, ProposalAdaptation, "_set_proposal", set_invalid_weights)
    assert_posterior_differs(half_lines)


def test_effects_initialized_far_outside_a_tiny_scale_converge():
    text = scale_below_rounding.text.replace("1:4", "1:40")
    data = {"y": np.tile([3, 1, 4, 2], 10)}
    model = jagslite.Model(f"model {{ {text} }}", data, chains=12, seed=1)
    model.update(1000)
    means = model.sample(500, "log_sd")["log_sd"].mean(axis=1)
    assert np.abs(means + 30.7).max() < 6  # uniform up to about -1.4, with a standard error of 1


@pytest.mark.parametrize("warmup", [1, 10, 11, 13])
def test_warmup_that_ends_before_the_first_nuts_transition_completes(warmup):
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(900, 4)), "y": rng.poisson(2, 900)}
    text = """model {
      for (i in 1:900) { y[i] ~ dpois(exp(inprod(x[i, ], b))) }
      for (j in 1:4) { b[j] ~ dt(0, 1, 4) } }"""
    model = jagslite.Model(text, data, seed=1)
    model.update(warmup)
    fit = model.sample(20, check=False)
    assert np.isfinite(fit["b"]).all()


def test_random_effects_are_noncentered():
    assert "non-centred" in repr(effects.build_model().plan)
    assert "non-centred" in repr(vectors.build_model().plan)
    assert "non-centred" not in repr(funnel.build_model().plan)


@pytest.fixture
def funnel_with_large_steps(without_proposals, block_states, monkeypatch):
    """NUTS alone, with a step size that suits only the wide part of the funnel."""

    def override_adaptation(_):
        for state in block_states:
            parameters = state.collect_parameters()
            parameters["nuts.kernel.transition.step_size"][0] = 0.9
            parameters["slice.period"][0] = 0

    patch_return_value(monkeypatch, BlockAdaptation, "_end_window", override_adaptation)
    return replace(funnel, draws=40_000)


def test_substeps_sample_the_narrow_part_of_a_funnel(funnel_with_large_steps):
    model = assert_posterior_matches(funnel_with_large_steps)
    assert np.sum(model.sample(10_000, "v", check=False).divergences) < 500


def test_substeps_without_reversibility_check_are_detected(funnel_with_large_steps, recompile_step):
    def skip_reverse_search(find_substep_count):
        @jit_helper
        def find_forward_count(integrator, start, end, step_size, energy, max_substeps):
            max_substeps = max_substeps if max_substeps == nuts.MAX_SUBSTEPS else 0
            return find_substep_count(integrator, start, end, step_size, energy, max_substeps)

        return find_forward_count

    recompile_step(nuts, "_step_nuts", _find_substep_count=skip_reverse_search)
    assert_posterior_differs(replace(funnel_with_large_steps, draws=150_000))


def test_large_steps_diverge_without_substeps(funnel_with_large_steps, recompile_step):
    recompile_step(nuts, "_step_nuts", MAX_SUBSTEPS=lambda _: 1)
    model = funnel_with_large_steps.build_model()
    model.update(1000)
    assert np.sum(model.sample(10_000, "v", check=False).divergences) > 1000


@pytest.mark.parametrize("recomputes_coordinates", [True, False])
def test_effects_are_unchanged_when_another_kernel_moves_their_mean(
    recomputes_coordinates, configure_adaptation, monkeypatch
):
    """The step size is negligible, so only stale coordinates can change the effects."""
    if not recomputes_coordinates:
        identity_kernel = SimpleNamespace(init_state=lambda context: KernelState([]))
        monkeypatch.setattr(block, "build_assignment_kernel", lambda *_: identity_kernel)
    configure_adaptation(initial_step_size=1e-12)
    fit = EXTERNAL_MEAN.build_model().sample(20, ["m", "x"], check=False)
    assert np.ptp(fit["m"], axis=1).min() > 0.1
    assert (np.ptp(fit["x"], axis=1).max() < 1e-6) == recomputes_coordinates


@pytest.mark.parametrize(
    ("method_name", "case"),
    [
        ("_add_half_line", half_lines),
        ("_add_half_line", BATCHED_SLICE),
        ("_add_interval", intervals),
        ("_add_simplex", simplex),
        ("_add_positive_definite", matrix),
        ("_add_noncentered", effects),
        ("_add_noncentered", vectors),
    ],
)
def test_wrong_jacobian_is_detected(method_name, case, monkeypatch):
    original = getattr(Transform, method_name)

    def halve_jacobian(self, *arguments):
        original(self, *arguments)
        self._jacobian[-1] = 0.5 * self._jacobian[-1]

    monkeypatch.setattr(Transform, method_name, halve_jacobian)
    assert_posterior_differs(case)


def test_unequal_intervals_for_integers_are_detected(monkeypatch):
    patch_arguments(monkeypatch, transform, "floor", lambda u: [u * u * 0.2])
    assert_posterior_differs(counts.with_samplers("gibbs"))


def test_dependent_nodes_in_one_batch_are_detected(monkeypatch):
    """Each element of the batch then has only the terms that depend on it alone."""
    group_by_dependency = Terms.group_by_dependency

    def select_unary_terms(self, variables):
        terms, dependency = group_by_dependency(self, variables)
        return terms.take(dependency >= 0), dependency[dependency >= 0]

    monkeypatch.setattr(coloring, "find_color_classes", lambda terms, u: ([u], u[:0]))
    monkeypatch.setattr(Terms, "group_by_dependency", select_unary_terms)
    assert_posterior_differs(coupled.with_samplers("gibbs"))


@pytest.mark.parametrize("case", [half_lines, constraint, funnel, jump])
def test_tempered_density_is_detected(case, without_proposals, monkeypatch):
    inject_density_error(monkeypatch, Transform, "build_program", 2)
    assert_posterior_differs(case)
