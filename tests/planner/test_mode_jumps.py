"""The search for modes and the jumps between them, against quadrature on a grid."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.mcmc.modes import kernel, search
from jagslite.mcmc.modes.config import DEFAULT_SEARCH_CONFIG
from jagslite.numerics.optimization import estimate_log_volume
from jagslite.planner.rules import mode_jumps
from jagslite.runtime.chain import Chain
from jagslite.runtime.compiled_model import ModelSpec
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    define_case,
    inject_density_error,
)

normal = stats.norm.logpdf
RNG = np.random.default_rng(1)
CLUSTERS = np.concatenate([RNG.normal(-50, 0.2, 4), RNG.normal(50, 0.3, 4)])
TWO_GROUPS = np.concatenate([RNG.normal(-3, 1, 10), RNG.normal(3, 1, 11)])
TIMES = np.arange(1.0, 21)
SIGNAL = np.sin(1.1 * TIMES) + RNG.normal(0, 0.3, 20)
CONFLICTING = 11.3 + 0.15 * np.linspace(-1.6, 1.6, 15)
MIXTURE = """for (k in 1:2) { m[k] ~ dnorm(centre[k], precision[k]) }
    for (i in 1:length(y)) { z[i] ~ dcat(c(1, 1))\n y[i] ~ dnorm(m[z[i]], 1) }"""


def build_grid(count, *ranges):
    return [x.ravel() for x in np.meshgrid(*(np.linspace(*each, count) for each in ranges))]


def build_model(text, data, **options):
    options = {"seed": 1, "cores": 1, "progress": False} | options
    return jagslite.Model(f"model {{ {text} }}", data, **options)


def is_searched(model):
    return any("other modes" in row.reason for row in model.plan)


@define_case("m ~ dnorm(1, 0.1)\n y ~ dnorm(m^2, 25)", {}, 2000, y=25)
def squared_mean(rng):
    (m,) = build_grid(400_000, (-6, 6))
    return normal(m, 1, 10**0.5) + normal(25, m * m, 0.2), {"m": m}


@define_case("m ~ dnorm(0, 1.0E-4)\n for (i in 1:8) { y[i] ~ dt(m, 4, 1) }", {}, 2000, y=CLUSTERS)
def separated_cauchy_data(rng):
    (m,) = build_grid(400_000, (-70, 70))
    return normal(m, 0, 100) + stats.cauchy.logpdf(CLUSTERS, m[:, None], 0.5).sum(1), {"m": m}


@define_case(
    """m ~ dnorm(0, 1)\n tau ~ dgamma(0.001, 0.001)
    for (i in 1:15) { y[i] ~ dnorm(m, tau) }""",
    {},
    2000,
    y=CONFLICTING,
)
def prior_data_conflict(rng):
    (m,) = build_grid(400_000, (-6, 14))
    rate = 0.001 + 0.5 * np.square(CONFLICTING - m[:, None]).sum(axis=1)
    return normal(m) - 7.501 * np.log(rate), {"m": m}


@define_case(
    "m ~ dnormmix(centre, precision, w)\n y ~ dpois(exp(m / 1000))",
    {},
    2000,
    w=[0.2, 0.3, 0.5],
    centre=[-300, 0, 700],
    precision=[1, 1e6, 0.01],
    y=1,
)
def unequal_widths(rng):
    k = rng.choice(3, 200_000, p=[0.2, 0.3, 0.5])
    m = rng.normal(np.array([-300, 0, 700])[k], np.array([1, 1e-3, 10])[k])
    return m / 1000 - np.exp(m / 1000), {"m": m}


@define_case(
    "w ~ dunif(0, 9)\n for (i in 1:20) { y[i] ~ dnorm(sin(w * i), 10) }", {}, 2000, y=SIGNAL
)
def aliased_frequency(rng):
    (w,) = build_grid(400_000, (0, 9))
    return compute_normal_log_density(SIGNAL, np.sin(w[:, None] * TIMES), 10), {"w": w}


RANGES = """east[i] ~ dnorm(0, 1 / 900)\n north[i] ~ dnorm(15, 1 / 900)
    for (k in 1:2) { d[i, k] ~ dnorm(sqrt((east[i] - s[k])^2 + (north[i] - s[k])^2), 4) }"""


def integrate_ranges(count):
    east, north = build_grid(1600, (-24, 24), (-24, 24))
    log_weights = normal(east, 0, 30) + normal(north, 15, 30)
    log_weights += normal(20.2, np.hypot(east, north), 0.5)
    log_weights += normal(23.9, np.hypot(east + 10, north + 10), 0.5)
    is_kept = log_weights > log_weights.max() - 25
    values = {"east": east[is_kept], "north": north[is_kept]}
    return log_weights[is_kept], {k: np.tile(x[:, None], count) for k, x in values.items()}


@define_case(f"for (i in 1:1) {{ {RANGES} }}", {"east": "NUTS"}, 2000, d=[[20.2, 23.9]], s=[0, -10])
def mirrored_position(rng):
    return integrate_ranges(1)


@define_case(f"for (i in 1:6) {{ {RANGES} }}", {}, 2000, d=[[20.2, 23.9]] * 6, s=[0, -10])
def independent_positions(rng):
    return integrate_ranges(6)


@define_case(
    """mu ~ dnorm(0.3, 25)
    for (i in 1:60) { m[i] ~ dnorm(mu, 0.1)\n y[i] ~ dnorm(abs(m[i]), 400) }""",
    {},
    600,
    y=[4] * 60,
)
def signs_with_shared_mean(rng):
    (mu,) = build_grid(20_000, (-3, 3))
    scale = np.sqrt(10 + 1 / 400)
    log_likelihood = np.logaddexp(normal(4, mu, scale), normal(-4, mu, scale))
    return normal(mu, 0.3, 0.2) + 60 * log_likelihood, {"mu": mu}


@define_case(
    """c ~ dnorm(0.4, 1)\n sigma ~ dunif(0.1, 2)
    for (j in 1:6) { b[j] ~ dnorm(0, sigma^-2)\n y[j] ~ dpois(exp(b[j] + 1)) }
    w ~ dnorm(abs(c) + 0.05 * b[1], 100)""",
    {"b": "NUTS"},
    2000,
    y=[1, 5, 2, 3, 6, 2],
    w=1.5,
)
def sign_beside_noncentered_effects(rng):
    sigma = rng.uniform(0.1, 2, 400_000)
    b = rng.normal(size=(len(sigma), 6)) * sigma[:, None]
    c = rng.choice([-1, 1], len(sigma)) * rng.normal(1.5 - 0.05 * b[:, 0], 0.1)
    log_weights = ([1, 5, 2, 3, 6, 2] * b - np.exp(b + 1)).sum(axis=1) + normal(c, 0.4)
    return log_weights, {"c": c, "sigma": sigma, "b": b}


@define_case(MIXTURE, {}, 2000, y=TWO_GROUPS, centre=[0, 1], precision=[0.04, 0.1])
def asymmetric_mixture(rng):
    a, b = build_grid(400, (-5, 5), (-5, 5))
    likelihood = np.logaddexp(normal(TWO_GROUPS, a[:, None]), normal(TWO_GROUPS, b[:, None]))
    return normal(a, 0, 5) + normal(b, 1, 10**0.5) + likelihood.sum(1), {"m": np.c_[a, b]}


CASES = (
    squared_mean,
    separated_cauchy_data,
    prior_data_conflict,
    unequal_widths,
    aliased_frequency,
    mirrored_position,
    independent_positions,
    signs_with_shared_mean,
    sign_beside_noncentered_effects,
    asymmetric_mixture,
)


@pytest.mark.parametrize("case", CASES)
def test_modes_are_sampled_in_proportion_to_their_mass(case):
    assert is_searched(assert_posterior_matches(case))


def test_jumps_with_a_wrong_density_are_detected(monkeypatch):
    inject_density_error(monkeypatch, mode_jumps, "Transform", 1)
    assert_posterior_differs(independent_positions)


def test_jumps_without_refreshed_coordinates_are_detected(monkeypatch):
    monkeypatch.setattr(mode_jumps, "_build_refreshes", lambda *_: [])
    assert_posterior_differs(independent_positions)


@pytest.mark.parametrize("seed", range(3))
def test_inaccurate_fits_leave_the_posterior_invariant(seed, monkeypatch):
    search_modes, rng = kernel.search_modes, np.random.default_rng(seed)

    def perturb_modes(*arguments):
        modes = search_modes(*arguments)
        return modes._replace(
            centers=modes.centers + rng.normal(0, 0.3, modes.centers.shape),
            cholesky_factors=modes.cholesky_factors
            * rng.uniform(0.7, 2, (*modes.centers.shape, 1)),
            log_masses=modes.log_masses + rng.normal(0, 0.7, modes.log_masses.shape),
        )

    monkeypatch.setattr(kernel, "search_modes", perturb_modes)
    assert_posterior_matches(replace(mirrored_position, draws=4000))


@pytest.mark.parametrize(("inits", "sign"), [(None, 1), ({"m": [2, -2]}, -1), ({"m": [-2, 2]}, 1)])
def test_exchangeable_mixture_keeps_one_labeling_in_all_chains(inits, sign):
    data = {"y": TWO_GROUPS, "centre": [0, 0], "precision": [0.01, 0.01]}
    model = build_model(MIXTURE, data, chains=6, inits=inits)
    model.update(300)
    assert (sign * np.diff(model.sample(300, ["m"], check=False)["m"]) > 0).all()
    assert any("one labelling" in row.reason for row in model.plan)


@pytest.mark.parametrize("seed", range(4))
def test_growth_curve_with_vague_priors_leaves_its_plateaus(seed):
    x = np.linspace(100, 1500, 12)
    y = 200 / (1 + 8 * np.exp(-0.003 * x)) + np.random.default_rng(seed).normal(0, 3, 12)
    text = """for (k in 1:3) { t[k] ~ dnorm(0, 1.0E-4) }\n tau ~ dgamma(0.001, 0.001)
        for (i in 1:12) { y[i] ~ dnorm(exp(t[1]) / (1 + exp(t[2] - exp(t[3]) * x[i])), tau) }"""
    model = build_model(text, {"x": x, "y": y}, seed=seed)
    model.update(500)
    medians = np.median(model.sample(200, ["t"], check=False)["t"], axis=1)
    np.testing.assert_allclose(medians, np.tile(np.log([200, 8, 0.003]), (4, 1)), atol=0.3)


@pytest.mark.parametrize("case", [mirrored_position, signs_with_shared_mean])
@pytest.mark.parametrize("iteration", [7, 60])
def test_chain_continues_exactly_from_a_state_in_warmup(case, iteration):
    spec = ModelSpec(f"model {{ {case.text} }}", jagslite.data.load(case.data), None, 0)
    original = Chain.from_initial_values(spec.build(), 5, {})
    original.run_iterations(iteration)
    restored = Chain.from_state(spec.build(), original.copy_state())
    for chain in (original, restored):
        chain.run_iterations(150)
    np.testing.assert_array_equal(original.context.state, restored.context.state)


def test_search_is_shared_by_the_chains_and_bounded(monkeypatch):
    start_counts, find_optima = [], search.find_optima

    def count_starts(bound, starts):
        start_counts.append(len(starts) - 1)
        return find_optima(bound, starts)

    monkeypatch.setattr(search, "find_optima", count_starts)
    build_model("m ~ dnorm(0, 1.0E-6)\n y ~ dnorm(sin(m), 100)", {"y": 0.5}).update(1)
    assert 100 < sum(start_counts) <= DEFAULT_SEARCH_CONFIG.max_start_count


COEFFICIENTS = "a ~ dnorm(0, 0.01)\n b ~ dnorm(0, 0.01)\n s ~ dt(0, 1, 1) T(0, )\n p ~ dbeta(1, 1)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] ~ dnorm(a + b * x[i], s^-2)", False),
        ("y[i] ~ dpois(s * exp(a + b * x[i]))", False),
        ("e[i] ~ dnorm(0, 1)\n y[i] ~ dbern(ilogit(logit(p) + b * x[i] + s * e[i]))", False),
        ("z[i] ~ dbern(p)\n y[i] ~ dbern(z[i] * phi(a + b * x[i]))", False),
        ("y[i] ~ dnorm(a + b * x[i] + 500, s^-2)", True),
        ("y[i] ~ dt(a + b * x[i], 1, 4)", True),
        ("y[i] ~ dnorm(a * b * x[i], 1)", True),
        ("y[i] ~ dnorm(a + exp(b * x[i]), 1)", True),
        ("y[i] ~ dpois(exp(a + cos(b * x[i])))", True),
        ("y[i] ~ dpois(exp(a + 1 / (b - x[i])))", True),
        ("y[i] ~ dpois(exp(a + (b - x[i])^3))", True),
        ("z[i] ~ dbern(p)\n y[i] ~ dbern(z[i] * ilogit(a) + (1 - z[i]) * phi(b * x[i]))", True),
    ],
)
def test_only_structures_that_allow_several_modes_are_searched(body, expected):
    data = {"x": [-1.3, 0.4, 2.2, 3.1], "y": [0, 1, 0, 1]}
    text = f"{COEFFICIENTS}\n for (i in 1:4) {{ {body} }}"
    assert is_searched(build_model(text, data, chains=1)) == expected


@pytest.mark.parametrize("size", [1, 5, 80])
def test_log_volume_of_a_normal_density_sums_its_log_scales(size):
    rng = np.random.default_rng(size)
    scales, center = np.exp(rng.normal(size=size)), rng.normal(size=size)
    volume = estimate_log_volume(lambda u: (0.0, (center - u) / scales**2), center)
    assert volume == pytest.approx(np.log(scales).sum(), abs=1e-4)


@pytest.mark.parametrize(("effect_count", "is_joint"), [(8, True), (30, False)])
def test_large_hierarchy_with_a_count_has_no_joint_search(effect_count, is_joint):
    text = """n ~ dpois(40) m ~ dnorm(0, 1) s ~ dunif(0, 2) w ~ dnorm(n + m^2, 1)
      for (i in 1:length(y)) { e[i] ~ dnorm(m, pow(s, -2)) y[i] ~ dt(e[i], 1, 3) }"""
    data = {"y": np.linspace(-1, 1, effect_count), "w": 42}
    model = build_model(text, data, chains=1, samplers=dict.fromkeys(["m", "s", "e"], "nuts"))
    kernels = model._compiled.planner_state.kernels
    sizes = [each.target.group_size for each in kernels if isinstance(each, kernel.ModeJumpKernel)]
    assert sizes and (effect_count + 2 in sizes) == is_joint


@pytest.mark.filterwarnings("ignore:.*transitions diverged")  # where the square root is undefined
def test_the_neck_of_a_funnel_is_not_taken_for_a_mode():
    text = """model {
      a ~ dt(0.9, 1.5, 7)
      for (i in 1:13) { x[i] ~ dnorm(-0.2, exp(0.5 * a))
        y[i] ~ dnorm(sqrt(1 + 0.5 * x[i]), 1) } }"""
    y = np.random.default_rng(0).normal(1, 1, 13)
    fit = jagslite.sample(text, {"y": y}, monitor="a", seed=1)
    assert abs(np.median(fit["a"]) - 0.9) < 1.5
