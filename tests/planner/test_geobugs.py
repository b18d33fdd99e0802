"""Models with GeoBUGS priors: their plans, and their posteriors against importance sampling."""

import numpy as np
import pytest

import jagslite
from jagslite.errors import ModelError
from jagslite.planner.rules import sparse_fields
from tests.library.test_spatial import build_second_order_weights, compute_covariance, encode_map
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
    patch_return_value,
)

FIELD, SCALE = "Gaussian block, Hamiltonian", "slice and Metropolis"
SIZE, SAMPLE_COUNT = 20, 50_000
PATH_WEIGHTS = np.eye(SIZE, k=1) + np.eye(SIZE, k=-1)
OBSERVED_AREAS, COUNTS = np.array([1, 6, 11, 19]), np.array([0, 2, 4, 1])
LIKELIHOOD = "for (i in 1:4) { y[i] ~ dpois(exp(u[area[i]])) } s ~ dunif(0.1, 0.5)"


def build_data(weights):
    adj, w, num = encode_map(weights)
    return {"adj": adj, "w": w, "num": num, "y": COUNTS, "area": OBSERVED_AREAS + 1}


def compute_log_likelihood(u):
    return (COUNTS * u[:, OBSERVED_AREAS] - np.exp(u[:, OBSERVED_AREAS])).sum(axis=1)


@define_case(
    """u[1:20] ~ car.proper(rep(a, 20), w, adj, num, rep(1, 20), pow(s, -2), g); a ~ dnorm(0, 1)
    g ~ dunif(min.bound(w, adj, num, rep(1, 20)), max.bound(w, adj, num, rep(1, 20)))"""
    + LIKELIHOOD,
    {"u": FIELD, "a": FIELD},
    draws=2000,
    **build_data(PATH_WEIGHTS),
)
def proper_field(rng):
    eigenvalues, eigenvectors = np.linalg.eigh(PATH_WEIGHTS)
    a, s = rng.normal(size=(SAMPLE_COUNT, 1)), rng.uniform(0.1, 0.5, (SAMPLE_COUNT, 1))
    g = rng.uniform(1 / eigenvalues[0], 1 / eigenvalues[-1], (SAMPLE_COUNT, 1))
    noise = rng.normal(size=(SAMPLE_COUNT, SIZE)) / np.sqrt(1 - g * eigenvalues)
    u = a + s * noise @ eigenvectors.T
    return compute_log_likelihood(u), {"a": a, "s": s, "g": g}


@define_case(
    "u[1:20] ~ dcar_normal(adj, w, num, pow(s, -2))" + LIKELIHOOD,
    {"u": FIELD},
    draws=2000,
    **build_data(PATH_WEIGHTS),
)
def unconstrained_field(rng):
    s = rng.uniform(0.1, 0.5, (SAMPLE_COUNT, 1))
    walk = s * rng.normal(size=(SAMPLE_COUNT, SIZE)).cumsum(axis=1)
    u = walk - walk[:, 11:12] + rng.uniform(-3, 3, (SAMPLE_COUNT, 1))
    return compute_log_likelihood(u), {"s": s, "u": u}


@define_case(
    "u[1:20] ~ car.normal(adj, w, num, 100 * pow(s, -2))" + LIKELIHOOD,
    {"s": SCALE},
    draws=2000,
    **build_data(build_second_order_weights(SIZE)),
)
def second_order_walk(rng):
    s = rng.uniform(0.1, 0.5, (SAMPLE_COUNT, 1))
    walk = 0.1 * s * rng.normal(size=(SAMPLE_COUNT, SIZE)).cumsum(axis=1).cumsum(axis=1)
    trend = np.linspace(-1, 1, SIZE)
    slopes = rng.uniform(-4, 4, SAMPLE_COUNT) - walk @ trend / (trend @ trend)
    u = walk - walk.mean(axis=1, keepdims=True) + slopes[:, None] * trend
    return compute_log_likelihood(u), {"s": s, "u": u}


@define_case(
    """omega[1:2, 1:2] ~ dwish(R, 8); v[1:2, 1:20] ~ mv.car(adj, w, num, omega)
    for (i in 1:4) { y[i] ~ dpois(exp(v[1, area[i]] - v[2, area[i]])) }""",
    {"omega": SCALE},
    draws=2000,
    R=0.5 * np.eye(2),
    **build_data(PATH_WEIGHTS),
)
def multivariate_field(rng):
    factors = rng.normal(0, np.sqrt(2), (SAMPLE_COUNT, 2, 8))
    omega = factors @ factors.swapaxes(1, 2)
    steps = np.linalg.cholesky(np.linalg.inv(omega)) @ rng.normal(size=(SAMPLE_COUNT, 2, SIZE))
    v = steps.cumsum(axis=2) - steps.cumsum(axis=2).mean(axis=2, keepdims=True)
    return compute_log_likelihood(v[:, 0] - v[:, 1]), {"omega": omega, "v": v}


@define_case(
    "u[1:20] ~ car.l1(adj, 2 * w, num, 0.5 / s)" + LIKELIHOOD,
    {"s": SCALE},
    draws=2000,
    **build_data(PATH_WEIGHTS),
)
def laplace_field(rng):
    s = rng.uniform(0.1, 0.5, (SAMPLE_COUNT, 1))
    walk = s * rng.laplace(size=(SAMPLE_COUNT, SIZE)).cumsum(axis=1)
    u = walk - walk.mean(axis=1, keepdims=True)
    return compute_log_likelihood(u), {"s": s, "u": u}


@define_case(
    """u[1] ~ dnorm(0, 1); for (t in 2:20) { u[t] ~ dnorm(u[t - 1], 9) }
    for (i in 1:4) { y[i] ~ ddexp(u[area[i]], r) } r ~ dgamma(4, 4)""",
    {"u": FIELD, "r": SCALE},
    draws=2000,
    y=COUNTS,
    area=OBSERVED_AREAS + 1,
)
def laplace_noise(rng):
    r, steps = rng.gamma(4, 1 / 4, (SAMPLE_COUNT, 1)), rng.normal(size=(SAMPLE_COUNT, SIZE))
    u = (steps / np.append(1, [3] * (SIZE - 1))).cumsum(axis=1)
    return (np.log(r) - r * abs(COUNTS - u[:, OBSERVED_AREAS])).sum(axis=1), {"r": r, "u": u}


def test_wrong_mixing_scales_change_the_posterior(monkeypatch):
    patch_return_value(
        monkeypatch, sparse_fields, "expand_laplace_terms", lambda m: m._replace(draws=2 * m.draws)
    )
    assert_posterior_differs(laplace_field)


@pytest.mark.parametrize(
    "case",
    [
        laplace_field,
        laplace_noise,
        proper_field,
        unconstrained_field,
        second_order_walk,
        multivariate_field,
    ],
)
def test_field_matches_importance_sampling(case):
    assert_posterior_matches(case)


def test_restored_chain_continues_identically():
    assert_restored_chain_continues(laplace_field.build_model())


def test_absolute_value_with_another_use_is_left_to_nuts():
    text = """model { u[1:20] ~ car.l1(adj, w, num, 2)
        for (i in 1:4) { y[i] ~ dpois(exp(u[area[i]] + abs(u[1] - u[2]))) } }"""
    plan = jagslite.Model(text, build_data(PATH_WEIGHTS), chains=1).plan
    assert {row.sampler for row in plan} == {"solved", "NUTS"}


@pytest.mark.parametrize(
    ("prior", "predictor", "weights"),
    [
        ("dcar_normal(adj, w, num, 1)", "u[i] + b", PATH_WEIGHTS),
        ("car.normal(adj, w, num, 1)", "u[i] + b * (i - 10.5)", build_second_order_weights(SIZE)),
    ],
    ids=["level", "trend"],
)
def test_flat_coefficient_in_the_null_space_is_an_error(prior, predictor, weights):
    text = f"""model {{ u[1:20] ~ {prior}; b ~ dflat()
        for (i in 1:20) {{ z[i] ~ dpois(exp({predictor})) }} }}"""
    adj, w, num = encode_map(weights)
    with pytest.raises(ModelError, match="not a proper distribution"):
        jagslite.sample(text, {"adj": adj, "w": w, "num": num, "z": [2] * SIZE}, warmup=50, seed=1)


def test_prediction_uses_the_parameters_of_its_own_field():
    rng = np.random.default_rng(0)
    sites, values = rng.random((2, 25)), rng.normal(size=(2, 24))
    text = """model {
        for (k in 1:2) { S[k, 1:24] ~ spatial.exp(rep(k, 24), x[1:24], y[1:24], tau[k], 2 * k, 1)
                         tau[k] ~ dgamma(2, 2) }
        for (j in 1:2) { new[j] ~ spatial.unipred(0, x[25], y[25], S[3 - j, ]) } }"""
    model = jagslite.Model(text, {"x": sites[0], "y": sites[1], "S": values}, chains=1, seed=1)
    model.update(200)
    fit = model.sample(1000, ["new", "tau"], check=False)
    for j, k in (0, 2), (1, 1):
        precision = np.linalg.inv(compute_covariance("spatial.exp", sites, 1, 2 * k, 1))[-1]
        mean = -precision[:-1] @ (values[k - 1] - k) / precision[-1]
        z = (fit["new"][0, :, j] - mean) * np.sqrt(precision[-1] * fit["tau"][0, :, k - 1])
        assert abs(z.mean()) < 0.15 and abs(z.std() - 1) < 0.1


def test_spatial_exp_has_the_plan_of_the_written_out_model():
    rng = np.random.default_rng(1)
    data = {"x": rng.random(30), "y": rng.random(30), "z": rng.normal(size=30)}
    rest = "for (i in 1:30) { z[i] ~ dnorm(S[i], 4) } phi ~ dunif(1, 9) tau ~ dgamma(1, 1)"
    written_out = """S[1:30] ~ dmnorm.vcov(rep(0, 30), V); for (i in 1:30) { for (j in 1:30) {
        V[i, j] <- exp(-phi * sqrt((x[i] - x[j])^2 + (y[i] - y[j])^2)) / tau } }"""
    first, second = (
        jagslite.Model(f"model {{ {prior} {rest} }}", data, chains=1, seed=1).plan
        for prior in ("S[1:30] ~ spatial.exp(rep(0, 30), x, y, tau, phi, 1)", written_out)
    )
    assert first["S"] == second["S"] == "Gaussian block, integrated out"


def test_prediction_from_another_distribution_is_an_error():
    text = "model { for (i in 1:2) { S[i] ~ dnorm(0, 1) } t ~ spatial.unipred(0, 1, 1, S[]) }"
    with pytest.raises(ModelError, match=r"`S\[\]` is not one `spatial.exp`"):
        jagslite.Model(text)
