import itertools

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.mcmc import spike_slab, spike_slab_state
from jagslite.planner.analysis import spike_slab as spike_slab_analysis
from tests.reference_posterior import patch_return_value

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.JagsliteWarning")


def sample_model(text, data, monitor, draws=20_000, uses_kernel=True):
    model = jagslite.Model(text, data, chains=2, seed=1, cores=1, progress=False)
    assert (model.plan["g"] == "spike and slab") == uses_kernel
    model.update(500)
    return model.sample(draws, monitor)


def compute_z_score(draws, expected):
    """Return the largest z-score by batch means, with a cap on the standard error."""
    batches = draws.reshape(50, -1, *draws.shape[2:]).mean(axis=1)
    standard_error = batches.std(axis=0, ddof=1) / np.sqrt(50)
    return np.max(np.abs(batches.mean(axis=0) - expected) / np.clip(standard_error, 2e-5, 0.05))


def list_subsets(p):
    return np.array(list(itertools.product([0, 1], repeat=p)))


def draw_correlated_columns(rng, n, p):
    X = rng.normal(1.5, 1, (n, p))
    X[:, 1] = X[:, 0] + rng.normal(0, 0.3, n)
    return X


NORMAL_MODEL = """model {
  for (i in 1:n) { y[i] ~ dnorm(o[i] + a + c * z[i] + inprod(X[i,], g * b), w[i]) }
  for (j in 1:p) { g[j] ~ dbern(pi[j]); b[j] ~ dnorm(m[j], P[j]) }
  a ~ dnorm(1, 2); c ~ dnorm(-0.5, 1)
}"""


def compute_normal_z_score():
    rng, n, p = np.random.default_rng(1), 25, 4
    X, (z, o), w = (
        draw_correlated_columns(rng, n, p),
        rng.normal(size=(2, n)),
        rng.uniform(0.5, 2, n),
    )
    y = o + 0.5 * X[:, 0] + 0.3 * X[:, 2] + rng.normal(0, w**-0.5)
    pi, m, P = np.array([[0.2, 0.4, 0.5, 0.7], [0.5, -0.3, 0, 1], [1, 3, 0.5, 2]])
    mean, variance = np.append(m, [1, -0.5]), 1 / np.append(P, [2, 1])
    log_weights, moments = [], []
    for g in list_subsets(p):
        A = np.column_stack([X * g, np.ones(n), z])
        covariance = (A * variance) @ A.T + np.diag(1 / w)
        gain = (A * variance).T @ np.linalg.inv(covariance)
        first = mean + gain @ (y - o - A @ mean)
        moments.append([*g, *first, *(first**2 + variance - np.diag(gain @ A) * variance)])
        log_weights.append(
            stats.multivariate_normal(o + A @ mean, covariance).logpdf(y)
            + stats.bernoulli(pi).logpmf(g).sum()
        )
    fit = sample_model(
        NORMAL_MODEL, dict(n=n, p=p, X=X, y=y, z=z, o=o, w=w, pi=pi, m=m, P=P), list("gbac")
    )
    coefficients = np.dstack([fit["b"], fit["a"], fit["c"]])
    values = np.dstack([fit["g"], coefficients, coefficients**2])
    return compute_z_score(values, special.softmax(log_weights) @ np.array(moments))


def test_normal_data_agree_with_enumeration():
    assert compute_normal_z_score() < 4.5


def test_wrong_prior_odds_are_detected(monkeypatch):
    build_log_odds = spike_slab_analysis.build_log_odds
    monkeypatch.setattr(spike_slab_analysis, "build_log_odds", lambda p: build_log_odds(p) + 0.15)
    assert compute_normal_z_score() > 4.5


def test_wrong_intercept_index_is_detected(monkeypatch):
    design_class = spike_slab.Design
    monkeypatch.setattr(
        spike_slab, "Design", lambda **fields: design_class(**fields | {"intercept_index": 0})
    )
    assert compute_normal_z_score() > 4.5


@pytest.mark.parametrize("prior", ["dgamma(3, 2)", "dgamma(3, 2) T(1.0E-9, 1.0E9)", "dlnorm(0, 2)"])
def test_hyperparameters_agree_with_quadrature(prior):
    text = f"""model {{
      for (i in 1:n) {{ y[i] ~ dnorm(inprod(X[i,], g * b), tau) }}
      for (j in 1:p) {{ g[j] ~ dbern(probability); b[j] ~ dnorm(0, tau * ratio) }}
      probability ~ dbeta(2, 3); tau ~ dgamma(2, 1); ratio ~ {prior}
    }}"""
    rng, n, p = np.random.default_rng(2), 15, 3
    X = draw_correlated_columns(rng, n, p)
    y = 0.4 * X[:, 0] + rng.normal(size=n)
    ratio_prior = stats.lognorm(0.5**0.5) if "dlnorm" in prior else stats.gamma(3, scale=0.5)
    log_weights, moments = [], []
    for g, ratio in itertools.product(list_subsets(p), np.geomspace(0.01, 50, 60)):
        shape = np.eye(n) + (X * g) @ X.T / ratio
        k, rate = g.sum(), 1 + y @ np.linalg.solve(shape, y) / 2
        log_weights.append(
            special.betaln(2 + k, 3 + p - k)
            + ratio_prior.logpdf(ratio)
            + np.log(ratio)
            - np.linalg.slogdet(shape)[1] / 2
            - (2 + n / 2) * np.log(rate)
        )
        moments.append([*g, (2 + k) / (5 + p), (2 + n / 2) / rate, ratio])
    fit = sample_model(text, dict(n=n, p=p, X=X, y=y), ["g", "probability", "tau", "ratio"])
    assert (
        compute_z_score(np.dstack(list(fit.values())), special.softmax(log_weights) @ moments) < 4.5
    )


def compute_binary_z_score(link, inverse, prior="dnorm(0, 1)", uses_kernel=True, draws=20_000):
    """Compare with quadrature over (a, b₁, b₂) in each of the four models."""
    text = f"""model {{
      for (i in 1:n) {{ {link}(q[i]) <- a + inprod(X[i,], g * b); y[i] ~ dbin(q[i], size[i]) }}
      for (j in 1:2) {{ g[j] ~ dbern(0.4); b[j] ~ {prior} }}
      a ~ dnorm(0, 1)
    }}"""
    rng, n = np.random.default_rng(3), 12
    X, size = draw_correlated_columns(rng, n, 2) - 1, rng.integers(0, 4, n)
    y = rng.binomial(size, special.expit(X[:, 0] - 0.5))
    axis = (np.arange(50) - 24.5) / 5
    slab = (np.arange(60) + 0.5) / 15 if "T(" in prior else axis
    points = np.array(np.meshgrid(axis, slab, slab)).reshape(3, -1).T
    total, moments = 0, 0
    for g in list_subsets(2):
        q = inverse(points[:, :1] + points[:, 1:] @ (X * g).T)
        weights = (q**y * (1 - q) ** (size - y)).prod(axis=1) * np.exp(-(points**2).sum(axis=1) / 2)
        weights *= stats.bernoulli(0.4).pmf(g).prod()
        total += weights.sum()
        moments += np.concatenate([g * weights.sum(), weights @ points, weights @ points**2])
    fit = sample_model(text, dict(n=n, X=X, y=y, size=size), list("gab"), draws, uses_kernel)
    coefficients = np.dstack([fit["a"], fit["b"]])
    return compute_z_score(np.dstack([fit["g"], coefficients, coefficients**2]), moments / total)


def test_logistic_data_agree_with_quadrature():
    assert compute_binary_z_score("logit", special.expit) < 4.5


def test_wrong_trial_counts_are_detected(monkeypatch):
    patch_return_value(
        monkeypatch,
        spike_slab,
        "Hyperparameters",
        lambda h: h._replace(dispersion=h.dispersion + 1),
    )
    spike_slab.Hyperparameters._fields = spike_slab_state.Hyperparameters._fields
    assert compute_binary_z_score("logit", special.expit) > 4.5


def test_probit_data_agree_with_quadrature():
    assert compute_binary_z_score("probit", special.ndtr) < 4.5


def test_wrong_link_is_detected(monkeypatch):
    patch_return_value(
        monkeypatch, spike_slab, "Design", lambda d: d._replace(link=spike_slab_state.LOGIT)
    )
    assert compute_binary_z_score("probit", special.ndtr) > 4.5


def test_unsupported_regressions_match_quadrature_with_other_kernels():
    assert compute_binary_z_score("logit", special.expit, "dnorm(0, 1) T(0,)", False, 5000) < 4.5


SIMPLE_MODEL = """model {
  for (i in 1:n) { y[i] ~ dnorm(a + inprod(X[i,], g * b), 1) }
  for (j in 1:p) { g[j] ~ dbern(pi); b[j] ~ dnorm(0, P) }
  a ~ dflat()
"""


def test_swaps_move_a_strong_effect_between_duplicate_columns():
    rng = np.random.default_rng(4)
    X = rng.normal(size=(50, 3))
    X[:, 2] = X[:, 0]
    data = dict(n=50, p=3, X=X, y=3 * X[:, 0] + rng.normal(size=50), pi=1e-6, P=0.1)
    g = sample_model(SIMPLE_MODEL + "}", data, "g", 2000)["g"]
    assert compute_z_score(g, [0.5, 0, 0.5]) < 4.5
    assert np.abs(np.diff(g[..., 0])).mean() > 0.4


def test_coefficients_in_several_blocks_match_closed_form():
    rng, n, p = np.random.default_rng(5), 30, 140
    X, y = rng.normal(size=(n, p)), rng.normal(size=n)
    fit = sample_model(SIMPLE_MODEL + "}", dict(n=n, p=p, X=X, y=y, pi=1, P=20), ["a", "b"], 1000)
    A = np.column_stack([np.ones(n), X])
    covariance = np.linalg.inv(A.T @ A + np.diag([0] + [20] * p))
    deviations = np.dstack([fit["a"], fit["b"]]) - covariance @ A.T @ y
    assert (
        compute_z_score(
            np.dstack([deviations, deviations**2]), [0] * (p + 1) + [*covariance.diagonal()]
        )
        < 5
    )


def test_slab_precision_mixes_despite_many_excluded_slabs():
    rng = np.random.default_rng(6)
    X = rng.normal(size=(40, 500))
    data = dict(n=40, p=500, X=X, y=2 * X[:, 0] + rng.normal(size=40), pi=0.002)
    P = sample_model(SIMPLE_MODEL + "P ~ dgamma(2, 2) }", data, "P", 1000)["P"][0]
    assert np.corrcoef(P[1:], P[:-1])[0, 1] < 0.5


def test_parameters_of_the_offset_are_sampled_by_another_kernel():
    """A wide uniform intercept has the posterior of a flat one, but is no covariate."""
    rng = np.random.default_rng(7)
    X = rng.normal(size=(30, 3))
    data = dict(n=30, p=3, X=X, y=2 + 0.4 * X[:, 0] + rng.normal(size=30), pi=0.5, P=1)
    flat = sample_model(SIMPLE_MODEL + "}", data, ["g", "a"], 200_000)
    uniform = sample_model(
        SIMPLE_MODEL.replace("dflat()", "dunif(-50, 50)") + "}", data, ["g", "a"], 10_000
    )
    for name in flat:
        assert compute_z_score(uniform[name], flat[name].mean(axis=(0, 1))) < 4.5


def test_pseudo_prior_affects_only_excluded_slabs():
    rng = np.random.default_rng(8)
    data = dict(n=20, p=2, X=rng.normal(size=(20, 2)), y=rng.normal(size=20), pi=0.7, P=1)
    pseudo = SIMPLE_MODEL.replace(
        "dnorm(0, P)", "dnorm((1 - g[j]) * 9, g[j] * P + (1 - g[j]) * 100)"
    )
    pseudo_fit, reference_fit = (
        sample_model(text + "}", data, ["g", "b"], 2000) for text in (pseudo, SIMPLE_MODEL)
    )
    assert np.array_equal(pseudo_fit["g"], reference_fit["g"])
    assert pseudo_fit["b"][pseudo_fit["g"] == 0].mean() == pytest.approx(9, abs=0.01)


def test_chains_do_not_depend_on_monitors_or_chunking():
    rng = np.random.default_rng(9)
    data = dict(n=20, p=4, X=rng.normal(size=(20, 4)), y=rng.normal(size=20), pi=0.5)
    unchunked, chunked = (
        jagslite.Model(SIMPLE_MODEL + "P ~ dexp(1) }", data, seed=1) for _ in range(2)
    )
    parts = [chunked.sample(20, ["a", "b"])["a"], chunked.sample(30, "a")["a"]]
    assert np.array_equal(unchunked.sample(50, "a")["a"], np.hstack(parts))
