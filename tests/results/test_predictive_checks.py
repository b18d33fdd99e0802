"""Predictive checks, against closed forms and against replicates simulated with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jagslite
from jagslite.results.plotting import predictive_plots
from jagslite.results.replicates import Response
from jagslite.runtime.evaluation.expectations import MEANS_BY_DISTRIBUTION

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")

OCCUPANCY = """model {
  for (site in 1:length(y[, 1])) {
    z[site] ~ dbern(psi)
    for (visit in 1:length(y[1, ])) { y[site, visit] ~ dbern(z[site] * p) }
  }
  psi ~ dbeta(1, 1)
  p ~ dbeta(1, 1)
}"""
POISSON_LOGNORMAL = """model {
  for (i in 1:length(y)) { e[i] ~ dnorm(0, 1)  y[i] ~ dpois(exp(mu + sigma * e[i])) }
  mu ~ dnorm(0, 0.1)
  sigma ~ dunif(0, 3)
}"""
POISSON = "model { for (i in 1:length(y)) { y[i] ~ dpois(rate) }  rate ~ dgamma(1, 0.1) }"
GROUPS = """model {
  for (i in 1:length(y)) { y[i] ~ dnorm(a[school[i]], tau) }
  for (s in 1:max(school)) { a[s] ~ %s }
  mu ~ dnorm(0, 0.01)
  tau ~ dgamma(1, 1)
  tau_a ~ dgamma(1, 1)
}"""


def sample(model, data, **options):
    return jagslite.sample(model, data, chains=2, draws=500, seed=1, cores=1, **options)


def simulate_detections(seed, is_heterogeneous):
    rng = np.random.default_rng(seed)
    p = rng.beta(0.8, 1.2, (250, 1)) if is_heterogeneous else 0.4
    y = ((rng.random((250, 8)) < p) & (rng.random((250, 1)) < 0.7)).astype(float)
    y[rng.random(y.shape) < 0.15] = np.nan
    return y


@pytest.fixture(scope="module")
def heterogeneous():
    y = simulate_detections(0, True)
    return y, sample(OCCUPANCY, {"y": y})


def get_first_response(fit, group_by=None):
    return fit.run.simulate_replicates(None, group_by, None, True).responses[0]


@pytest.mark.parametrize("statistic", ["freeman_tukey", "Chi-square"])
def test_site_p_value_equals_numpy_reference(heterogeneous, statistic):
    y, fit = heterogeneous
    rng, visit_counts = np.random.default_rng(2), np.isfinite(y).sum(axis=1)
    psi, p = fit["psi"].reshape(-1, 1), fit["p"].reshape(-1, 1)
    totals = rng.binomial(visit_counts, p * (rng.random((len(p), len(y))) < psi))
    expected = psi * p * visit_counts

    def compute_discrepancy(x):
        if statistic == "freeman_tukey":
            return ((np.sqrt(x) - np.sqrt(expected)) ** 2).sum(axis=1)
        return ((x - expected) ** 2 / expected).sum(axis=1)

    observed = compute_discrepancy(np.nansum(y, axis=1))
    reference = (compute_discrepancy(totals) > observed).mean()
    check = fit.check_predictive(statistic, group_by="site")
    np.testing.assert_allclose(check.observed, observed)
    assert abs(check.p_value - reference) < 4 * np.sqrt(2) * max(check.mcse, 0.002)
    assert check.redrawn == ("z",)
    assert check.groups["observed"].sum() == pytest.approx(observed.mean())


def test_misspecified_occupancy_is_rejected(heterogeneous):
    fit = heterogeneous[1]
    check = fit.check_predictive("chi_square", "site")
    assert check.p_value < 0.01
    assert fit.check_predictive().p_value == check.p_value  # the units are the sites


@pytest.mark.filterwarnings("ignore::jagslite.DataWarning")
@pytest.mark.parametrize("statistic", ["freeman_tukey", "chi_square"])
def test_missing_covariate_of_occupancy_is_found_only_by_redrawing(statistic):
    rng, habitat = np.random.default_rng(3), np.repeat(["fen", "wood"], 60)
    is_occupied = rng.random(120) < np.where(habitat == "fen", 0.75, 0.3)
    y = is_occupied[:, None] & (rng.random((120, 5)) < 0.6)
    fit = sample(OCCUPANCY, {"y": y, "habitat": habitat})
    assert fit.check_predictive(statistic, "habitat").p_value < 0.01
    assert fit.check_predictive(statistic, "habitat", resample={"z": False}).p_value > 0.1


@pytest.mark.parametrize("curvature", [0, 1.5])
def test_default_statistic_finds_a_missing_square_in_a_logistic_regression(curvature):
    text = """model {
      for (i in 1:length(y)) { y[i] ~ dbern(ilogit(a + b * x[i])) }
      a ~ dnorm(0, 0.1); b ~ dnorm(0, 0.1)
    }"""
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, 300)
    y = rng.logistic(size=300) < x + curvature * (x**2 - 1)
    p_value = sample(text, {"x": x, "y": y}).check_predictive().p_value
    assert p_value < 0.01 if curvature else p_value > 0.05


def test_conditioning_on_states_hides_misfit_that_redrawing_shows():
    """Occupancy is nearly fixed by the data, so replicates that keep it copy its pattern."""
    rng = np.random.default_rng(3)
    is_occupied = rng.random((120, 1)) < np.repeat([0.9, 0.1], 60)[:, None]
    fit = sample(OCCUPANCY, {"y": is_occupied & (rng.random((120, 6)) < 0.7)})

    def compute_contrast(totals):
        return totals[:60].sum() - totals[60:].sum()

    assert fit.check_predictive(compute_contrast, "site").p_value < 0.005
    assert 0.1 < fit.check_predictive(compute_contrast, "site", resample={"z": False}).p_value < 0.9


@pytest.mark.parametrize("seed", range(2))
def test_well_specified_models_are_not_rejected(seed):
    rng = np.random.default_rng(seed)
    school = np.repeat(np.arange(1, 21), 5)
    scores = rng.normal(rng.normal(size=20)[school - 1])
    for model, data, group_by in [
        (OCCUPANCY, {"y": simulate_detections(seed, False)}, "site"),
        (POISSON_LOGNORMAL, {"y": rng.poisson(np.exp(rng.normal(1, 0.7, 40)))}, None),
        (GROUPS % "dnorm(mu, tau_a)", {"y": scores, "school": school}, "school"),
    ]:
        check = sample(model, data).check_predictive(group_by=group_by)
        assert check.redrawn
        assert 0.05 < check.p_value < 0.95


def test_p_value_of_mean_equals_closed_form():
    y = np.random.default_rng(1).normal(0.8, 1, 10)
    model = "model { for (i in 1:10) { y[i] ~ dnorm(mu, 1) }  mu ~ dnorm(0, 10) }"
    fit = sample(model, {"y": y})
    expected = stats.norm.sf(y.mean(), y.sum() / 20, np.sqrt(1 / 20 + 1 / 10))
    check = fit.check_predictive(np.mean)
    assert abs(check.p_value - expected) < 4 * check.mcse < abs(check.p_value - 0.5)
    assert fit.check_predictive("mean").p_value == check.p_value


def test_replicates_leave_unsurveyed_cells_missing(heterogeneous):
    y, fit = heterogeneous
    check = fit.check_predictive(lambda x: (np.isnan(x) != np.isnan(y)).sum())
    assert not check.replicated.any()
    assert check.p_value == 0.5  # every draw is a tie
    assert fit.check_predictive(np.std).observed[0] == pytest.approx(np.nanstd(y))


def test_expected_values_without_affine_form_equal_lognormal_mean():
    y = np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(1, 0.7, 30)))
    fit = sample(POISSON_LOGNORMAL, {"y": y})
    mu, sigma = fit["mu"].reshape(-1, 1), fit["sigma"].reshape(-1, 1)
    ratios = get_first_response(fit).expected / np.exp(mu + sigma**2 / 2)
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(ratios.size)
    assert ratios.std() < 0.15


def test_known_states_are_redrawn_with_exact_expected_values():
    model = """model {
      for (i in 1:40) {
        z[i, 1] <- 1
        for (t in 2:4) { z[i, t] ~ dbern(phi * z[i, t - 1])  y[i, t - 1] ~ dbern(p * z[i, t]) }
      }
      phi ~ dbeta(1, 1)
      p ~ dbeta(1, 1)
    }"""
    rng = np.random.default_rng(0)
    y = np.cumprod(rng.random((40, 3)) < 0.7, axis=1) * (rng.random((40, 3)) < 0.6)
    known = np.where(np.cumsum(y[:, ::-1], axis=1)[:, ::-1], 1, np.nan)
    fit = sample(model, {"y": y, "z": np.column_stack([np.full(40, np.nan), known])})
    expected = fit["p"].reshape(-1, 1) * fit["phi"].reshape(-1, 1) ** np.tile([1, 2, 3], 40)
    np.testing.assert_allclose(get_first_response(fit).expected, expected)


MEAN_CASES = {
    "dnorm": "2, 1",
    "dt": "2, 1, 9",
    "dlogis": "2, 3",
    "ddexp": "2, 3",
    "dbern": "0.3",
    "dpois": "2",
    "dgampois": "2, 3",
    "dbin": "0.3, 7",
    "dnegbin": "0.3, 2",
    "dbetabin": "2, 3, 9",
    "dbeta": "2, 3",
    "dgamma": "2, 3",
    "dexp": "3",
    "dlnorm": "0.3, 4",
    "dunif": "0, 5",
    "dmnorm": "w, V",
    "dmnorm.vcov": "w, V",
    "dmt": "w, V, 9",
    "dmulti": "w, 2",
}


def test_mean_formulas_equal_means_of_draws():
    assert MEAN_CASES.keys() == MEANS_BY_DISTRIBUTION.keys()
    data, lines = {"w": [1, 3], "V": np.eye(2)}, ["u ~ dnorm(0, 1)"]
    for name, arguments in MEAN_CASES.items():
        data[f"y.{name}"] = [1, 1] if "w" in arguments else 0.5 if name == "dbeta" else 1
        lines.append(f"y.{name} ~ {name}({arguments})")
    fit = sample("model {\n" + "\n".join(lines) + "\n}", data)
    responses = fit.run.simulate_replicates(None, None, None, True).responses
    assert len(responses) == len(MEAN_CASES)
    for response in responses:
        errors = response.replicated - response.expected
        assert (abs(errors.mean(axis=0)) < 4 * errors.std(axis=0) / np.sqrt(len(errors))).all()


@pytest.mark.parametrize(
    ("prior", "group_by", "expected"),
    [
        ("dnorm(mu, tau_a)", "school", ("a",)),
        ("dnorm(mu, tau_a)", None, ()),
        ("dnorm(0, 1)", "s", ("a",)),
        ("dnorm(0, 1.0E-4)", "school", ()),
        ("dnorm(0, tau * 1.0E-6)", "school", ()),
    ],
)
def test_group_effects_are_redrawn_unless_their_prior_is_vague(prior, group_by, expected):
    rng, school = np.random.default_rng(0), np.repeat(np.arange(1, 13), 4)
    fit = sample(
        GROUPS % prior, {"y": rng.normal(rng.normal(size=12)[school - 1]), "school": school}
    )
    check = fit.check_predictive(group_by=group_by)
    assert check.redrawn == expected
    assert 0.05 < check.p_value < 0.95


def test_censored_observations_are_completed():
    model = """model {
      for (i in 1:length(t)) { is_censored[i] ~ dinterval(t[i], 1)  t[i] ~ dexp(rate) }
      rate ~ dgamma(1, 1)
    }"""
    t = np.random.default_rng(0).exponential(size=200)
    fit = sample(model, {"t": np.where(t > 1, np.nan, t), "is_censored": t > 1})
    assert 0.2 < fit.check_predictive("mean").p_value < 0.8


def test_rootogram_and_calibration_show_misfit():
    rng = np.random.default_rng(0)
    y = rng.poisson(4, 300) * (rng.random(300) < 0.7)
    edges, observed, replicated = predictive_plots.compute_count_frequencies(
        get_first_response(sample(POISSON, {"y": y}))
    )
    expected = 300 * stats.poisson.pmf(edges[:-1] + 0.5, y.mean())
    np.testing.assert_allclose(replicated.mean(axis=0), expected, atol=1.5)
    assert observed[0] == (y == 0).sum() > replicated[:, 0].max()

    x = rng.normal(size=600)
    data = {"x": x, "y": rng.random(600) < 1 / (1 + np.exp(-3 * x))}
    template = "model { for (i in 1:600) { y[i] ~ dbern(ilogit(b * x[i])) }  b ~ dnorm(%s) }"
    outside_fractions = []
    for prior in ("0, 0.1", "0.5, 1.0E4"):
        response = get_first_response(sample(template % prior, data))
        _, observed, replicated = predictive_plots.compute_calibration_curves(response)
        lower, upper = np.quantile(replicated, (0.025, 0.975), axis=0)
        outside_fractions.append(((observed < lower) | (observed > upper)).mean())
    assert outside_fractions[0] < 0.15 < 0.5 < outside_fractions[1]


@pytest.mark.parametrize("kind", ["check", "calibration", "rootogram"])
def test_plots_take_groups_and_axes(heterogeneous, kind, tmp_path):
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    heterogeneous[1].plot(kind, path=tmp_path / "plot.png", axes=axes, group_by="site")
    assert axes.get_title("left").startswith("y, totalled by site")
    assert (tmp_path / "plot.png").stat().st_size


def test_loaded_fit_gives_equal_check(tmp_path):
    fit = sample(OCCUPANCY, {"y": simulate_detections(1, False)[:40]}, monitor="psi")
    fit.save(tmp_path / "saved.fit")
    check = jagslite.load(tmp_path / "saved.fit").check_predictive()
    np.testing.assert_array_equal(check.replicated, fit.check_predictive().replicated)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"statistic": "freeman"}, "freeman_tukey"),
        ({"statistic": lambda y: y}, "one number"),
        ({"statistic": lambda y: None}, "one number"),
        ({"statistic": lambda y: np.nan}, "is NaN"),
        ({"statistic": lambda a, b, c: 0}, "3 arguments"),
        ({"group_by": "cite"}, "site"),
        ({"names": "psi"}, "not an observed variable"),
        ({"resample": "q"}, "resample"),
    ],
)
def test_invalid_arguments(heterogeneous, arguments, message):
    with pytest.raises(jagslite.UsageError, match=message):
        heterogeneous[1].check_predictive(**arguments)


@pytest.mark.parametrize(
    ("likelihood", "y", "arguments", "message"),
    [
        ("y[i, 1] ~ dnorm(p, 1)", [[-1], [1]], {"statistic": "freeman_tukey"}, "non-negative"),
        ("y[i, 1] ~ dpois(1000 - log(p))", [[0], [0]], {}, "zeros or ones trick"),
        ("y[i, ] ~ dmulti(c(p, 1), 3)", [[1, 2], [0, 3]], {"group_by": "i"}, "nothing to compare"),
    ],
)
def test_meaningless_check_is_an_error(likelihood, y, arguments, message):
    fit = sample(f"model {{ p ~ dbeta(1, 1)  for (i in 1:2) {{ {likelihood} }} }}", {"y": y})
    with pytest.raises(jagslite.UsageError, match=message):
        fit.check_predictive(**arguments)


@pytest.mark.parametrize(("known_count", "expected"), [(2, ("k",)), (36, ())])
def test_sparse_labels_are_redrawn_but_a_covariate_is_kept(known_count, expected):
    model = """model {
      for (i in 1:40) { k[i] ~ dbern(w)  y[i] ~ dnorm(b * k[i], 1) }
      w ~ dbeta(1, 1)
      b ~ dnorm(0, 0.01)
    }"""
    k = np.arange(40) % 2
    data = {"k": np.where(np.arange(40) < known_count, k, np.nan)}
    fit = sample(model, data | {"y": np.random.default_rng(0).normal(4 * k)})
    assert fit.check_predictive().redrawn == expected


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 4)), min_size=1, max_size=30))
def test_totals_and_frequencies_lose_no_observation(pairs):
    counts, groups = np.transpose(pairs)
    rows = counts[None].astype(float)
    response = Response("y", np.ones(len(counts), bool), True, rows, rows, None, groups, groups)
    totals = response.sum_by(groups)
    assert totals.observed[0].tolist() == [counts[groups == g].sum() for g in np.unique(groups)]
    assert predictive_plots.compute_count_frequencies(response)[1].sum() == len(counts)


def test_default_statistic_accepts_a_covariate_that_is_seen_only_with_a_detection():
    text = """model {
      for (i in 1:200) { x[i] ~ dunif(0, 3); y[i] ~ dbern(exp(-rate * x[i])) }
      rate ~ dexp(1)
    }"""
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 3, 200)
    y = rng.random(200) < np.exp(-x)
    assert sample(text, {"x": np.where(y, x, np.nan), "y": y}).check_predictive().p_value > 0.05
