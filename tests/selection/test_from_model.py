import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.selection import Point, Problem, solve, variational

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.DataWarning")

rng = np.random.default_rng(1)
X, Z = rng.normal(size=(150, 8)), rng.normal(size=150)
PREDICTOR = 0.5 + Z + 1.5 * X[:, 1] - X[:, 4]
BINARY, NORMAL = 1.0 * (PREDICTOR + rng.logistic(size=150) > 0), PREDICTOR + rng.normal(size=150)
PARTS = dict(
    slab="dnorm(0, 1)",
    response="dbern(ilogit(eta[i]))",
    coefficients="a ~ dflat(); c ~ dflat()",
    rest="share <- 0.2",
)
TEMPLATE = """model {{
  for (j in 1:p) {{ g[j] ~ dbern(share); b[j] ~ {slab}; beta[j] <- g[j] * b[j] }}
  for (i in 1:n) {{ eta[i] <- a + c * Z[i] + inprod(X[i,], beta); y[i] ~ {response} }}
  {coefficients}
  {rest}
}}"""


def fit_model(y=BINARY, X=X, Z=Z, data=(), **parts):
    data = dict(data, X=X, Z=Z, y=y, n=len(y), p=X.shape[1])
    return variational(
        TEMPLATE.format(**PARTS | parts), data, method="mean_field", seed=1, tol=1e-8
    )


def test_fixed_priors_match_spike_slab():
    actual = fit_model(slab="dnorm(0, 2)")
    expected = jagslite.spike_slab(
        X, BINARY, Z, log10odds=np.log10(0.25), sa=0.5, method="mean_field", tol=1e-8, seed=1
    )
    for name in ("pip", "beta", "beta_cov", "logw"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)
    assert actual.names == [f"g[{j}]" for j in range(1, 9)]
    assert {"g[2]", "g[5]", "a", "c"} <= set(actual.summary().index)


def test_covariate_priors_are_applied():
    fit = fit_model(coefficients="a ~ dnorm(-2, 1.0E8); c ~ dnorm(3, 1.0E8)")
    np.testing.assert_allclose(fit.beta_cov, [-2, 3], atol=1e-4)


@pytest.mark.parametrize(
    ("rest", "prior", "compute_inclusion"),
    [
        ("share <- h; h ~ dbeta(2, 30)", stats.beta(2, 30), lambda h: h),
        (
            "share <- 1 / (1 + 10^(-h)); h ~ dunif(-3, -1)",
            stats.uniform(-3, 2),
            lambda h: 1 / (1 + 10**-h),
        ),
        (
            "logit(share) <- h / 100; h ~ dnorm(-300, 0.001)",
            stats.norm(-300, 1000**0.5),
            lambda h: special.expit(h / 100),
        ),
    ],
)
def test_lattice_matches_fine_prior_grid(rest, prior, compute_inclusion):
    actual = fit_model(rest=rest)
    h = prior.ppf((np.arange(400) + 0.5) / 400)
    problem = Problem(X, BINARY, np.column_stack([np.ones(150), Z]), "binomial")
    fine = solve(problem, [Point(special.logit(compute_inclusion(value))) for value in h], seed=1)
    mean = h @ fine.w
    deviation = np.sqrt((h - mean) ** 2 @ fine.w)
    np.testing.assert_allclose(actual.pip, fine.pip, atol=0.003)
    assert actual.log_evidence == pytest.approx(fine.log_evidence, abs=0.02)
    assert actual.hyperparameters().loc["h", "mean"] == pytest.approx(mean, abs=0.05 * deviation)
    assert actual.draws(4000, 1, "h")["h"].std() == pytest.approx(deviation, rel=0.1)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_vague_precisions_match_mcmc_at_any_scale(unit):
    rest = "share ~ dbeta(1, 1); tau ~ dgamma(0.001, 1.0E-12); slab ~ dgamma(0.001, 1.0E-12)"
    parts = dict(slab="dnorm(0, slab)", response="dnorm(eta[i], tau)", rest=rest)
    actual = fit_model(unit * NORMAL, **parts).sample(4000)
    data = dict(X=X, Z=Z, y=unit * NORMAL, n=150, p=8)
    exact = jagslite.sample(TEMPLATE.format(**PARTS | parts), data, seed=1, chains=2, draws=4000)
    for name in ("share", "tau", "slab", "a"):
        assert actual[name].mean() == pytest.approx(
            exact[name].mean(), abs=0.15 * exact[name].std()
        )
        assert actual[name].std() == pytest.approx(exact[name].std(), rel=0.15)


def test_vague_slab_without_signal_gives_small_grid():
    fit = fit_model(
        np.arange(150) % 2, slab="dnorm(0, t)", rest="share <- 0.2; t ~ dgamma(0.001, 0.001)"
    )
    assert fit.pip.max() < 0.01
    assert len(fit.w) < 100


def test_separately_drawn_nodes_are_jointly_consistent():
    fit = fit_model(slab="dnorm(0, 4)", rest="share ~ dbeta(1, 4); size <- sum(g)")
    g, b = fit["g"][0], fit["b"][0]
    np.testing.assert_array_equal(fit["beta"][0], g * b)
    np.testing.assert_array_equal(fit["size"][0], g.sum(axis=1))
    eta = fit["a"] + fit["c"] * Z[2] + (g * b) @ X[2]
    np.testing.assert_allclose(fit["eta[3]"], eta)
    assert (np.abs(g.mean(axis=0) - fit.pip) < 4.5 * 0.5 / np.sqrt(1000)).all()
    assert stats.kstest(b[g == 0], stats.norm(0, 0.5).cdf).pvalue > 1e-4
    assert set(fit.draws(3)) == {"g", "b", "a", "c", "share"}
    with pytest.raises(jagslite.UsageError, match="Did you mean `size`"):
        fit["sise"]


def test_zero_column_keeps_its_index():
    fit = fit_model(X=np.insert(X, 2, 0, axis=1))
    np.testing.assert_allclose(fit.pip, np.insert(fit_model().pip, 2, 0.2), atol=1e-4)
    assert fit["g"].shape == (1, 1000, 9)


def test_missing_response_is_predicted():
    fit = fit_model(np.append(BINARY[:-1], np.nan))
    assert fit["y[150]"].mean() == pytest.approx(special.expit(fit["eta[150]"]).mean(), abs=0.07)


def test_binomial_counts_match_expanded_trials():
    other = BINARY[::-1]
    counts = fit_model(BINARY + other, response="dbin(ilogit(eta[i]), 2)")
    trials = fit_model(np.append(BINARY, other), np.vstack([X, X]), np.append(Z, Z))
    np.testing.assert_allclose(counts.pip, trials.pip, atol=1e-4)


def test_slab_variance_may_differ_by_variable():
    fit = fit_model(slab="dnorm(0, j)", coefficients="a <- 0.5; c <- 1")
    np.testing.assert_allclose(fit.sa[:, 0], 1 / np.arange(1, 9))
    assert "g[2]" in str(fit)


@pytest.mark.parametrize(
    ("parts", "line", "reason"),
    [
        (dict(response="dbern(phi(eta[i]))"), 3, "logit link"),
        (dict(response="dnorm(eta[i], i)"), 3, "same precision"),
        (dict(slab="dnorm(1, 1)"), 2, "mean 0"),
        (dict(slab="dnorm(0, t[j]); t[j] ~ dexp(1)"), 2, "one of 8 hyperparameters"),
        (dict(coefficients="a ~ dt(0, 1, 3); c ~ dflat()"), 4, "`a` enters the predictor"),
        (dict(coefficients="a ~ dnorm(m, 1); c <- 1; m ~ dexp(1)"), 4, "fixed prior mean"),
        (dict(rest="share <- 1 / (2 + k); k ~ dpois(3)"), 5, "`k` must be a continuous"),
    ],
)
def test_unsupported_model_raises_model_error_with_line(parts, line, reason):
    with pytest.raises(jagslite.ModelError, match=rf"(?s)line {line}: .*{reason}.*sample\(\)"):
        fit_model(**parts)


def test_invalid_data_raises_data_error():
    with pytest.raises(jagslite.DataError, match=r"`y\[\d+\]` = 2"):
        fit_model(BINARY + 1)
    with pytest.raises(jagslite.Error, match=r"X\[1,1\]"):
        fit_model(X=np.where(X[0, 0] == X, np.nan, X))
    with pytest.raises(jagslite.DataError, match="singular"):
        fit_model(Z=np.ones(150))
    with pytest.raises(jagslite.DataError, match="nothing to explain"):
        fit_model(np.zeros(150))


def test_text_data_are_coded_by_their_use():
    actual = fit_model(np.where(BINARY, "yes", "no"), Z=np.where(Z > 0, "T", "F"))
    np.testing.assert_array_equal(actual.beta_cov, fit_model(Z=1.0 * (Z > 0)).beta_cov)
    with pytest.raises(jagslite.DataError, match="`Z`"):
        fit_model(Z=np.where(Z > 0, "high", "low"))
