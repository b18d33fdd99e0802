"""Leave-one-out, cross-validation and held-out scores, against closed forms and quadrature."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.errors import ConvergenceWarning, JagsliteWarning, ModelError, UsageError
from jagslite.runtime.evaluation.predictive import likelihood, refitting, scores, terms, units
from jagslite.warning_context import collect_warnings
from tests.runtime.predictive_cases import (
    CASES,
    build_gaussian_case,
    build_grid,
    build_independent_case,
)

pytestmark = pytest.mark.filterwarnings(
    "error::jagslite.errors.JagsliteWarning", "ignore::jagslite.errors.ConvergenceWarning"
)
TOLERANCE = 0.3  # about four Monte Carlo standard errors of these scores
MEAN = "model { for (i in 1:length(y)) { y[i] ~ dnorm(mu, 1) }  mu ~ dflat() }"


def sample_case(case, **options):
    return jagslite.sample(case.text, case.data, seed=1, cores=1, **options)


@functools.cache
def load_case(name):
    case = CASES[name]()
    return case, sample_case(case)


def assert_scores_match(estimate, expected):
    assert estimate.elpd == pytest.approx(expected.sum(), abs=TOLERANCE)
    np.testing.assert_allclose(estimate.pointwise["elpd"], expected, atol=0.15)


def build_row_masks(y):
    return np.repeat(np.eye(len(y), dtype=bool)[:, :, None], y.shape[1], axis=2)


@pytest.mark.parametrize("name", CASES)
def test_loo_matches_the_exact_score(name):
    case, fit = load_case(name)
    assert_scores_match(fit.loo(), case.compute_scores())


@pytest.mark.parametrize("name", ["normal_hierarchy", "occupancy", "mixture", "beta_binomial"])
def test_conditioning_on_latent_nodes_misses_the_exact_score(name, monkeypatch):
    case, fit = load_case(name)
    monkeypatch.setattr(units.UnitSelector, "select_units", lambda *_: [])
    with collect_warnings():
        assert fit.loo(max_refits=0).elpd > case.compute_scores().sum() + TOLERANCE


@pytest.mark.parametrize("name", ["change_point", "gross_outlier"])
def test_loo_without_refits_warns_and_misses_the_exact_score(name):
    case, fit = load_case(name)
    with pytest.warns(JagsliteWarning, match=r"`y\[(9|15)\]`.*max_refits"):
        assert fit.loo(max_refits=0).elpd > case.compute_scores().sum() + TOLERANCE


@pytest.mark.parametrize("name", ["occupancy", "random_slopes", "nested_effects", "abundance"])
def test_loo_leaves_out_whole_groups(name):
    case, fit = load_case(name)
    expected = case.compute_scores(build_row_masks(case.data["y"]))
    assert_scores_match(fit.loo(group_by="s"), expected)


def test_a_text_column_names_the_groups():
    y, site = np.array([0.1, 2.0, 0.4, 2.3, -1.0, -1.2]), np.array(list("ababcc"))
    text = """for (i in 1:6) { y[i] ~ dnorm(a[site[i]], 4) }
      for (s in 1:3) { a[s] ~ dnorm(0, pow(sigma, -2)) }"""
    is_same = site[:, None] == site
    case = build_gaussian_case(text, y, lambda s: s**2 * is_same + np.eye(6) / 4, site=site)
    estimate = sample_case(case, monitor="sigma").loo(group_by="site")
    assert list(estimate.pointwise.index) == ["a", "b", "c"]
    assert_scores_match(estimate, case.compute_scores(is_same[[0, 1, 4]]))


def test_waic_uses_the_marginal_likelihood():
    case, fit = load_case("occupancy")
    assert fit.waic().elpd == pytest.approx(case.compute_scores().sum(), abs=TOLERANCE)


@pytest.mark.parametrize("name", ["occupancy", "poisson_lognormal", "abundance", "gross_outlier"])
def test_cross_validation_matches_the_exact_score_of_its_folds(name):
    case, fit = load_case(name)
    estimate = fit.cross_validate(3)
    folds = estimate.pointwise["fold"].to_numpy()
    withheld = (folds[:, None] == folds).reshape(-1, *case.data["y"].shape)
    assert_scores_match(estimate, case.compute_scores(withheld=withheld))


def test_grouped_cross_validation_is_reproducible_and_goes_into_compare(tmp_path):
    case, fit = load_case("occupancy")
    estimate = fit.cross_validate(2, "s")
    folds, rows = estimate.pointwise["fold"].to_numpy(), build_row_masks(case.data["y"])
    assert_scores_match(
        estimate, case.compute_scores(rows, [rows[folds == f].any(0) for f in folds])
    )
    fit.save(tmp_path / "occupancy.fit")
    with ThreadPoolExecutor(2) as executor:
        again = jagslite.load(tmp_path / "occupancy.fit").cross_validate(2, "s", executor=executor)
    assert again.pointwise.equals(estimate.pointwise)
    worse = sample_case(case._replace(text=case.text.replace("p ~ dbeta(1, 1)", "p <- 0.95")))
    table = jagslite.compare(worse=worse.cross_validate(2, "s"), right=estimate)
    assert list(table.index) == ["right", "worse"]
    assert table.loc["right", "elpd"] == estimate.elpd
    grouped = jagslite.compare(worse=worse, right=fit, group_by="s")
    assert grouped.loc["right", "elpd"] == fit.loo(group_by="s").elpd
    with pytest.raises(UsageError, match="either fits"):
        jagslite.compare(fit, estimate)


@pytest.mark.parametrize("fold_count", [None, 8])
def test_censored_observations_score_their_interval(fold_count):
    times = np.array([0.3, np.nan, 1.1, 0.2, np.nan, 1.9, 0.7, 0.1])
    text = """model { for (i in 1:8) { frailty[i] ~ dgamma(3, 3)  y[i] ~ dexp(rate * frailty[i])
      late[i] ~ dinterval(y[i], 2) }  rate ~ dunif(0.1, 4) }"""
    scale = 3 / build_grid((0.1, 4), size=300)[0]
    exact = np.where(
        np.isnan(times), stats.lomax.logsf(2, 3, 0, scale), stats.lomax.logpdf(times, 3, 0, scale)
    )
    case = build_independent_case(text, {"y": times, "late": np.isnan(times)}, exact)
    fit = sample_case(case)
    assert_scores_match(fit.cross_validate(8) if fold_count else fit.loo(), case.compute_scores())


def test_the_constant_of_the_zeros_trick_is_removed():
    case, _ = load_case("normal_hierarchy")
    trick = "zeros[j] ~ dpois(20 - logdensity.norm(y[j], theta[j], pow(s[j], -2)))"
    text = case.text.replace("y[j] ~ dnorm(theta[j], pow(s[j], -2))", trick)
    fit = sample_case(case._replace(text=text, data={**case.data, "zeros": np.zeros(8)}))
    assert_scores_match(fit.loo(), case.compute_scores())


def test_multinomial_observations_integrate_their_own_simplex():
    counts = np.array([[5, 0, 1], [2, 2, 2], [0, 6, 0], [1, 1, 4], [3, 3, 0], [0, 1, 5]])
    text = """model { for (i in 1:6) { p[i, 1:3] ~ ddirch(c(a, a, a))
      y[i, 1:3] ~ dmulti(p[i, ], 6) }
      a ~ dunif(0.3, 5) }"""
    alpha = np.repeat(build_grid((0.3, 5))[0][:, None], 3, axis=2)
    case = build_independent_case(
        text, {"y": counts}, stats.dirichlet_multinomial.logpmf(counts, alpha, 6)
    )
    assert_scores_match(sample_case(case).loo(), case.compute_scores(np.eye(6, dtype=bool)))


def test_missing_elements_of_a_multivariate_observation_are_integrated_out():
    y = np.array([[0.3, 0.9], [np.nan, 1.5], [-1.0, -0.2], [2.0, np.nan], [0.5, 0.4]])
    text = "for (i in 1:5) { y[i, 1:2] ~ dmnorm(c(0, 0), P / sigma^2) }"
    block, is_observed = np.array([[1, 0.8], [0.8, 1]]), ~np.isnan(y)
    case = build_gaussian_case(
        text, y, lambda s: s**2 * np.kron(np.eye(5), block), P=np.linalg.inv(block)
    )
    rows, fit = build_row_masks(y) & is_observed, sample_case(case)
    expected = case.compute_scores(rows, rows | ~is_observed)
    assert_scores_match(fit.loo(), expected)
    assert_scores_match(fit.cross_validate(5), expected)


def test_elements_of_an_intrinsic_field_are_integrated_out():
    y = np.random.default_rng(1).normal(size=12).cumsum()
    text = """a ~ dnorm(0, 1.0E-4)  field[1:12] ~ drw1(pow(sigma, -2), t)
      for (i in 1:12) { y[i] ~ dnorm(a + field[i], 25) }"""
    differences = np.diff(np.eye(12), axis=0)
    walk = np.linalg.pinv(differences.T @ differences)
    case = build_gaussian_case(
        text, y, lambda s: 1e4 + s**2 * walk + np.eye(12) / 25, t=np.arange(12)
    )
    assert_scores_match(sample_case(case).loo(max_refits=2), case.compute_scores())


def test_elements_of_a_gaussian_process_are_integrated_out():
    x = np.linspace(0, 10, 24)
    kernel = np.exp(-abs(x[:, None] - x) / 2)
    y = np.random.default_rng(1).multivariate_normal(0 * x, kernel, method="cholesky")
    text = """f[1:24] ~ dmnorm(rep(0, 24), P / sigma^2)
      for (i in 1:24) { y[i] ~ dnorm(f[i], 100) }"""
    case = build_gaussian_case(
        text, y, lambda s: s**2 * kernel + np.eye(24) / 100, P=np.linalg.inv(kernel)
    )
    assert_scores_match(sample_case(case).loo(max_refits=3), case.compute_scores())


def test_beta_nodes_with_tiny_shapes_are_integrated_out():
    y = np.array([0, 0, 20, 20, 0, 20, 0])
    text = "model { for (i in 1:7) { p[i] ~ dbeta(0.001, 0.002)  y[i] ~ dbin(p[i], 20) } }"
    estimate = jagslite.sample(text, {"y": y}, seed=1).loo()
    assert_scores_match(estimate, stats.betabinom.logpmf(y, 20, 0.001, 0.002))


@pytest.mark.parametrize("is_broken", [False, True])
def test_an_influential_observation_with_a_moderate_pareto_k_is_refitted(monkeypatch, is_broken):
    y = np.array([1.0, 2.0, 9.0])
    text = """model { for (i in 1:3) { y[i] ~ dnorm(d[i], 1)  d[i] ~ dnorm(m, 1 / t^2) }
      m ~ dnorm(0, 0.01)  t ~ dunif(0, 10) }"""
    m, t = build_grid((-30, 30), (0, 10), size=200)
    exact = stats.norm.logpdf(y, m, np.hypot(t, 1))
    case = build_independent_case(text, {"y": y}, exact, stats.norm.logpdf(m, 0, 10))
    monkeypatch.setattr(scores.criteria, "get_max_k", lambda _: np.inf)
    monkeypatch.setattr(scores, "_MAX_EXTRA_RUN_COUNT", 0)
    monkeypatch.setattr(scores, "_MAX_STRONG_COUNT", 0)
    if is_broken:
        monkeypatch.setattr(scores, "_MAX_MODERATE_COUNT", 0)
    estimate = sample_case(case).loo()
    assert estimate.pointwise["is_refitted"].iloc[2] != is_broken
    # Without the refit the error is typically 0.5, but a rare draw in the tail can cancel it.
    assert is_broken or abs(estimate.elpd - case.compute_scores().sum()) < TOLERANCE


def test_effects_with_a_dozen_observations_are_integrated_out_of_a_small_model():
    groups = np.repeat(np.arange(6), 12)
    y = np.random.default_rng(1).normal(0.5 * (groups - 2.5))
    text = """for (i in 1:72) { y[i] ~ dnorm(a[group[i]], 1) }
      for (j in 1:6) { a[j] ~ dnorm(0, pow(sigma, -2)) }"""
    is_same = groups[:, None] == groups
    case = build_gaussian_case(text, y, lambda s: s**2 * is_same + np.eye(72), group=groups + 1)
    estimate = sample_case(case).loo(max_refits=0)
    assert estimate.p < 1  # it is about 5 if the effects are not integrated out
    assert_scores_match(estimate, case.compute_scores())


def test_a_short_fit_is_extended_until_its_score_is_precise():
    case, _ = load_case("mixture")
    fits = [jagslite.sample(case.text, case.data, seed=seed, draws=15) for seed in range(4)]
    with collect_warnings():
        extended, short = ([fit.loo(max_refits=n).elpd for fit in fits] for n in (None, 0))
    expected = case.compute_scores().sum()
    assert max(abs(extended - expected)) < 0.1 < max(abs(short - expected))


def test_adaptive_sampling_replaces_the_refit_of_a_costly_model(monkeypatch):
    case, fit = load_case("gross_outlier")
    monkeypatch.setattr(terms.ModelTerms, "estimate_cost", lambda _: 10**6)
    monkeypatch.setattr(scores, "RefitTask", None)  # a refit would raise
    assert_scores_match(fit.loo(), case.compute_scores())


def test_a_refit_whose_chains_disagree_warns(monkeypatch):
    sample_variables = refitting._sample_variables
    offsets = np.arange(4)[:, None, None]
    monkeypatch.setattr(refitting, "_sample_variables", lambda *a: sample_variables(*a) + offsets)
    fit = jagslite.sample(MEAN, {"y": [0.0, 1.0, 0.5, 0.2]}, seed=1)
    with pytest.warns(ConvergenceWarning, match="without fold . has not converged"):
        fit.cross_validate(2)


def test_windows_of_counts_grow_until_the_score_is_stable(monkeypatch):
    case, fit = load_case("abundance")
    find_ranges = likelihood.PredictiveLikelihood._find_ranges

    def find_narrow_ranges(self):
        support, sampled = find_ranges(self)
        return support, sampled[[0, 0]]

    monkeypatch.setattr(likelihood.PredictiveLikelihood, "_find_ranges", find_narrow_ranges)
    assert_scores_match(fit.loo(), case.compute_scores())


@pytest.mark.parametrize("seed", range(4))
def test_sums_match_enumeration_on_random_graphs(seed):
    rng = np.random.default_rng(seed)
    pairs, y = rng.integers(1, 7, (9, 2)), rng.normal(size=9)
    text = """model { for (n in 1:6) { z[n] ~ dbin(0.4, size[n]) }
      for (i in 1:9) { y[i] ~ dnorm(z[pair[i, 1]] - 0.5 * z[pair[i, 2]], 1) } }"""
    sizes = rng.integers(1, 3, 6)
    z = np.indices(sizes + 1).reshape(6, -1).T
    exact = stats.norm.logpdf(y, z[:, pairs[:, 0] - 1] - 0.5 * z[:, pairs[:, 1] - 1])
    data = {"y": y, "pair": pairs, "size": sizes}
    case = build_independent_case(text, data, exact, stats.binom.logpmf(z, sizes, 0.4).sum(axis=1))
    np.testing.assert_allclose(
        sample_case(case).loo().pointwise["elpd"], case.compute_scores(), atol=0.05
    )


def test_held_out_data_integrate_new_units_and_keep_fitted_ones():
    y, site = np.array([0.1, 2.0, 0.4, 2.3, -1.0, -1.2, 1.8, 3.0]), np.array(list("ababccbd"))
    text = """for (i in 1:length(y)) { y[i] ~ dnorm(a[site[i]], 100) }
      for (s in 1:max(site)) { a[s] ~ dnorm(0, pow(sigma, -2)) }"""
    y[6], is_same = 2.2, site[:, None] == site
    case = build_gaussian_case(text, y, lambda s: s**2 * is_same + np.eye(8) / 100)
    fit = sample_case(case._replace(data={"y": y[:6], "site": site[:6]}))
    expected = case.compute_scores(np.eye(8, dtype=bool)[6:], [np.arange(8) >= 6] * 2)
    assert_scores_match(fit.score_data({"y": y[6:], "site": site[6:]}), expected)
    with pytest.raises(UsageError, match="no response"):
        fit.score_data({"site": site[6:]})


def test_names_select_observations_and_skip_missing_values():
    y = np.array([0.3, np.nan, -0.5, 1.2, 0.1, 0.8, -0.2])
    fit = jagslite.sample(MEAN, {"y": y}, seed=1)
    assert list(fit.loo("y[1:3]").pointwise.index) == ["y[1]", "y[3]"]
    expected = stats.norm.logpdf(y[0], np.nanmean(y[1:]), np.sqrt(1 + 1 / 5))
    assert fit.loo(["y[1]", "y[1]"]).elpd == pytest.approx(expected, abs=0.05)


def test_an_improper_posterior_without_the_observation_is_reported():
    text = "model { for (i in 1:2) { y[i] ~ dnorm(mu[i], 1)  mu[i] ~ dflat() } }"
    fit = jagslite.sample(text, {"y": [0.0, 1.0]}, seed=1)
    with pytest.warns(JagsliteWarning, match="cannot be fitted without"):
        fit.loo()
    with pytest.warns(JagsliteWarning, match="penalty is above"):
        fit.waic()
    with pytest.raises(ModelError, match="without fold 1"):
        fit.cross_validate()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("loo", {"names": "mu"}, "`mu` is not observed"),
        ("loo", {"group_by": "site"}, "group_by"),
        ("loo", {"max_refits": -1}, "max_refits"),
        ("cross_validate", {"fold_count": 1}, "fold_count"),
        ("cross_validate", {"executor": 2}, "executor"),
        ("cross_validate", {"names": "y[1]"}, "at least two"),
    ],
)
def test_invalid_arguments_raise(method, options, message):
    fit = jagslite.sample(MEAN, {"y": [0.0, 1.0, 0.5]}, seed=1)
    with pytest.raises(UsageError, match=message):
        getattr(fit, method)(**options)
