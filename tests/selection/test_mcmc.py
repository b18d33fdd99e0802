"""The default method against exact posteriors, from enumeration and quadrature."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jagslite
from jagslite.selection import fitters, spike_slab
from jagslite.selection.mcmc import chain, pairs, runs, schedule
from tests.selection.reference import enumerate_linear, simulate_regression

X, Y, Z = simulate_regression("gaussian", n=40, p=6, covariates=1, seed=5)
X[:, 1], X[:, 2] = X[:, 0] + 0.2 * X[:, 1], X[:, 3] + 0.5 * X[:, 2]
LOG10ODDS = np.array([-1.0, -0.5, 0.0])
MODELS = np.array(list(itertools.product([False, True], repeat=6)))
LAYOUTS = {
    "one cluster": {},
    "clusters and tracked variables": {"_MAX_SINGLE_CLUSTER_SIZE": 0},
    "clusters and sampled variables": {"_MAX_SINGLE_CLUSTER_SIZE": 0, "_MAX_TRACKED_ENTRIES": 0},
}


def enumerate_default_posterior():
    """Return the weights of (model, sa), and the t distribution of β₀ and of u₁ for each."""
    design = np.column_stack([np.ones(len(Y)), Z])
    logodds, freedom = LOG10ODDS * np.log(10), len(Y) - 2
    rows = []
    for model, sa in itertools.product(MODELS, stats.invgamma(5, scale=5).ppf(np.r_[0.5:20] / 20)):
        columns = np.column_stack([design, X[:, model]])
        precision = columns.T @ columns + np.diag([0, 0, *[1 / sa] * model.sum()])
        covariance = np.linalg.inv(precision)
        mean = covariance @ columns.T @ Y
        squares = Y @ (Y - columns @ mean)
        log_weight = special.logsumexp(model.sum() * logodds - 6 * np.logaddexp(0, logodds))
        log_weight -= (np.linalg.slogdet(precision)[1] + model.sum() * np.log(sa)) / 2
        scale = np.sqrt(covariance.diagonal() * squares / freedom)
        first = 2 * model[0]
        moments = mean[first], scale[first], mean[1], scale[1]
        rows.append([log_weight - freedom / 2 * np.log(squares), *moments, *model])
    table = np.array(rows)
    return special.softmax(table[:, 0]), table[:, 5:], table[:, 1:3].T, table[:, 3:5].T


WEIGHTS, INDICATORS, FIRST_EFFECT, COVARIATE_EFFECT = enumerate_default_posterior()


def compute_exact_interval(weights, location, scale):
    def compute_excess(x, tail):
        return weights @ stats.t.cdf(x, len(Y) - 2, location, scale) / weights.sum() - tail

    return [optimize.brentq(compute_excess, -20, 20, tail) for tail in (0.025, 0.975)]


def compute_max_z_score(fit, pip):
    return np.max(np.abs(fit.pip - pip) / (fit.pip_error + 1e-3))


def fit_linear(monkeypatch, layout):
    for name, value in LAYOUTS[layout].items():
        monkeypatch.setattr(schedule, name, value)
    monkeypatch.setattr(runs, "_FIRST_LENGTH", 2000)
    monkeypatch.setattr(chain, "_RATE_MULTIPLIER", 1)
    # A sampled variable has one mixture component for each pass over X.
    monkeypatch.setattr(runs, "_ITERATIONS_PER_PASS", 8)
    monkeypatch.setattr(runs, "_MAX_PASSES", 256)
    return spike_slab(X, Y, Z, "gaussian", LOG10ODDS, seed=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_posterior_matches_enumeration(monkeypatch, layout):
    fit = fit_linear(monkeypatch, layout)
    assert compute_max_z_score(fit, WEIGHTS @ INDICATORS) < 4.5
    weights = WEIGHTS * INDICATORS[:, 0]
    assert fit.beta[0] == pytest.approx(weights @ FIRST_EFFECT[0], abs=0.05)
    interval = compute_exact_interval(weights, *FIRST_EFFECT)
    assert_allclose(fit.intervals(0).iloc[0], interval, atol=0.2)
    expected = WEIGHTS @ COVARIATE_EFFECT[0], *compute_exact_interval(WEIGHTS, *COVARIATE_EFFECT)
    assert_allclose(fit.covariates().iloc[1], expected, atol=0.08)
    sizes = np.bincount(INDICATORS.sum(axis=1).astype(int), WEIGHTS)
    assert_allclose(fit.model_size().reindex(range(7), fill_value=0), sizes, atol=0.06)


def test_omitted_sampling_correction_is_detected(monkeypatch):
    update = chain.update_sampled_variables

    def update_without_correction(state, prior, columns, variables, probabilities, table, rng):
        update(state, prior, columns, variables, np.ones_like(probabilities), table, rng)

    monkeypatch.setattr(chain, "update_sampled_variables", update_without_correction)
    monkeypatch.setattr(schedule, "_select_leads", lambda *_: np.empty(0, int))
    fit = fit_linear(monkeypatch, "clusters and sampled variables")
    assert compute_max_z_score(fit, WEIGHTS @ INDICATORS) > 4.5


def test_logistic_posterior_matches_quadrature_and_mean_field_does_not():
    rng = np.random.default_rng(3)
    carriers = rng.random(60) < 0.2
    X = np.column_stack([carriers, carriers ^ (np.arange(60) < 2)]).astype(float)
    y = carriers | (rng.random(60) < 0.4)
    axis = np.linspace(-12, 12, 81)
    u, first, second = np.meshgrid(np.linspace(-3, 3, 31), axis, axis, indexing="ij", sparse=True)
    log_likelihood = sum(
        special.log_expit((2 * outcome - 1) * (u + first * row[0] + second * row[1]))
        for row, outcome in zip(X, y, strict=True)
    )
    slab = 0.1 * stats.norm.pdf(axis, scale=3) * (axis[1] - axis[0])
    prior = slab + (np.abs(axis) < 1e-9)
    included = np.exp(log_likelihood) * slab[:, None] * prior
    total = (np.exp(log_likelihood) * prior[:, None] * prior).sum()
    masses = included.sum(axis=(0, 2))
    interval = np.interp([0.025, 0.975], (masses.cumsum() - masses / 2) / masses.sum(), axis)

    fit = spike_slab(X, y, log10odds=-1, sa=9, seed=1)
    assert abs(fit.pip[0] - included.sum() / total) < 4.5 * fit.pip_error[0]
    assert_allclose(fit.intervals(0).iloc[0], interval, atol=0.8)
    probability = (
        np.exp(log_likelihood) * prior[:, None] * prior * special.expit(u + first + second)
    )
    assert fit.predict([[1, 1]])[0] == pytest.approx(probability.sum() / total, abs=0.02)
    approximate = spike_slab(X, y, log10odds=-1, sa=9, seed=1, method="mean_field")
    assert abs(approximate.intervals(0).iloc[0, 1] - interval[1]) > 1.6


def fit_model(priors):
    text = f"""model {{
      for (j in 1:6) {{ g[j] ~ dbern(share); b[j] ~ dnorm(0, 1 / slab); beta[j] <- g[j] * b[j] }}
      for (i in 1:40) {{ y[i] ~ dnorm(a + c * Z[i] + inprod(X[i, ], beta), 1 / sigma) }}
      a ~ dnorm(2, 4); c ~ dnorm(0, 1 / variance)
      {priors}
    }}"""
    return jagslite.variational(text, {"X": X, "y": Y, "Z": Z[:, 0]}, seed=1)


@pytest.mark.parametrize("name", ["share", "slab", "sigma", "variance"])
def test_model_posterior_with_a_bimodal_prior_matches_enumeration(name):
    values = {"share": 0.2, "slab": 1.0, "sigma": 2.0, "variance": 0.1}
    low, high = {"share": (0.1, 0.5), "slab": (0.5, 4), "sigma": (2, 3), "variance": (0.01, 1)}[
        name
    ]
    priors = [f"{key} <- {value}" for key, value in values.items() if key != name]
    fit = fit_model(
        "; ".join([*priors, f"h ~ dnorm(0, 1); {name} <- ifelse(h > 0, {high}, {low})"])
    )
    design, results = np.column_stack([np.ones(40), Z]), []
    for value in (low, high):
        share, slab, sigma, variance = (values | {name: value}).values()
        u_prior = np.array([2, 0]), np.array([0.25, variance])
        results.append(enumerate_linear(X, Y, design, *u_prior, special.logit(share), slab, sigma))
    evidence, pip, u = zip(*results, strict=True)
    weights = special.softmax(evidence)
    assert compute_max_z_score(fit, weights @ pip) < 4.5
    assert_allclose(fit.beta_cov, weights @ u, atol=0.07)
    assert (fit["h"] > 0).mean() == pytest.approx(weights[1], abs=0.12)


@pytest.mark.parametrize("is_large", [False, True])
def test_chain_moves_between_a_sparse_and_a_dense_mode(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(runs, "compute_jump_period", lambda _: 10**6)
    rng = np.random.default_rng(1)
    X = rng.normal(size=(60, 6))
    y, grid = 0.5 * X[:, 0] + rng.normal(size=60), [(3, 0.01), (-4, 1)]
    evidence, pip, _ = zip(
        *(enumerate_linear(X, y, np.ones((60, 1)), np.zeros(1), 1e6, *point, 1) for point in grid),
        strict=True,
    )
    expected = special.softmax(evidence) @ pip
    assert 0.2 < expected[1] < 0.8
    logodds, sa = np.transpose(grid)
    arguments = X, y, None, "gaussian", logodds / np.log(10), sa
    with warnings.catch_warnings(action="ignore", category=jagslite.ConvergenceWarning):
        assert compute_max_z_score(spike_slab(*arguments, sigma=1, seed=1), expected) < 4.5
    monkeypatch.setattr(chain.Chain, "_jump_between_modes", lambda *_: None)
    assert compute_max_z_score(spike_slab(*arguments, sigma=1, seed=1), expected) > 4.5


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.floats(-12, 12), st.floats(-1000, 1000), st.integers(0, 1000))
def test_probabilities_do_not_depend_on_the_units_of_y(log10_scale, shift, seed):
    X, y, Z = simulate_regression("gaussian", p=80, seed=seed)
    X[:, 1] = X[:, 0]
    expected = spike_slab(X, y, Z, "gaussian", seed=seed)
    actual = spike_slab(X, 10**log10_scale * (y + shift), Z, "gaussian", seed=seed)
    assert_allclose(actual.pip, expected.pip, atol=1e-6)
    assert_allclose(actual.beta / 10**log10_scale, expected.beta, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_bayes_factor_and_grid_attributes_do_not_depend_on_the_units_of_y(scale):
    def compute_results(y, method):
        fit, null = (
            spike_slab(X, y, Z, "gaussian", log10odds, seed=1, method=method)
            for log10odds in (LOG10ODDS, -np.inf)
        )
        return np.r_[np.log(fit.bayes_factor(null)), fit.w, fit.sa, fit.alpha.ravel()]

    assert_allclose(compute_results(scale * Y, None), compute_results(Y, None), atol=1e-6)
    as_in_varbvs = [compute_results(y, "mean_field") for y in (scale * Y, Y)]
    assert not np.allclose(*as_in_varbvs, atol=0.01)


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_identical_columns_share_one_set(family):
    X, y, Z = simulate_regression(family, n=300)
    fit = spike_slab(np.column_stack([X, *[X[:, 0]] * 99]), y, Z, family, -2, seed=1)
    single, copies = fit.credible_sets()
    assert single.variables.tolist() == [3]
    assert sorted(copies.variables) == [0, *range(11, 110)]
    assert_allclose(copies.shares, 0.01, rtol=0.1)
    assert fit.summary()["set_size"].value_counts()[100] == 50


@pytest.mark.parametrize(("family", "effect"), [("gaussian", 3), ("binomial", 7)])
def test_pair_whose_effects_cancel_is_found(monkeypatch, family, effect):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 400))
    X[:, 112] = 0.99 * X[:, 105] + 0.14 * X[:, 112]  # in different blocks of the search
    y = effect * (X[:, 105] - X[:, 112]) + rng.normal(size=600)
    arguments = X, y if family == "gaussian" else y > 0, None, family, -3, 10
    assert (spike_slab(*arguments, seed=1).pip[[105, 112]] > 0.99).all()
    monkeypatch.setattr(runs, "select_pair", lambda *_: None)
    assert (spike_slab(*arguments, seed=1).pip[[105, 112]] < 0.5).all()


def test_pair_has_the_effects_of_a_ridge_regression():
    columns = X[:, :2] - X[:, :2].mean(axis=0)
    gram, gradient = columns.T @ columns, np.array([9.0, -9.0])
    correlation = gram[0, 1] / np.sqrt(gram[0, 0] * gram[1, 1])
    conditionals = schedule.Conditionals(
        np.zeros(2), gradient, gram.diagonal(), np.zeros(2), np.array([0.5, 0.1])
    )
    pair = pairs.Pairs(np.array([[0], [1]]), np.array([correlation]))
    _, effects = pairs.select_pair(conditionals, pair)
    assert_allclose(effects, np.linalg.solve(gram + np.diag([0.5, 0.1]), gradient))


def test_forced_and_constant_variables_keep_their_prior_probabilities():
    log10odds = np.array([[-np.inf], [-1], [-1], [-1], [np.inf], [-1], [-1]])
    fit = spike_slab(np.column_stack([X, np.ones(40)]), Y, Z, "gaussian", log10odds, seed=1)
    assert_allclose(fit.pip[[0, 4, 6]], [0, 1, 1 / 11], atol=0.01)
    assert np.isfinite(fit.intervals()).all(axis=None)
    assert_allclose(fit.draws(50)["included"].mean(axis=0)[[0, 4]], [0, 1])


def test_starting_values_select_the_mean_field_method():
    default = spike_slab(X, np.median(Y) < Y, seed=1)
    mean_field = spike_slab(X, np.median(Y) < Y, seed=1, method="mean_field")
    assert (default.method, mean_field.pip_error) == ("mcmc", None)
    assert_allclose(default.alpha @ default.w, mean_field.pip)
    assert spike_slab(X, Y, family="gaussian", mu=np.zeros(6)).method == "mean_field"
    with pytest.raises(jagslite.UsageError, match="`method` must be"):
        spike_slab(X, Y, family="gaussian", method="susie")


def test_short_chain_warns():
    with pytest.warns(jagslite.ConvergenceWarning, match="maxiter=5"):
        assert not spike_slab(X, Y, family="gaussian", maxiter=5, seed=1).converged


def test_slow_model_size_warns_and_maxiter_raises_the_limit_on_work(monkeypatch):
    monkeypatch.setattr(runs, "_MAX_SIZE_ERROR", 1e-3)
    monkeypatch.setattr(runs, "_MAX_MEAN_COST", 1)
    with pytest.warns(jagslite.ConvergenceWarning, match="in 192 iterations.*model_size"):
        assert not spike_slab(X, Y, family="gaussian", seed=1).converged
    with pytest.warns(jagslite.ConvergenceWarning, match=r"in \d{4} iterations"):
        spike_slab(X, Y, family="gaussian", maxiter=10**7, seed=1)


def test_printing_and_converged_do_not_run_the_mean_field_method(monkeypatch):
    monkeypatch.setattr(fitters, "solve_grid", lambda *_: pytest.fail("mean-field fit"))
    fit = spike_slab(X, Y, family="gaussian", seed=1)
    assert "variables are expected" in str(fit)
    assert fit.converged
