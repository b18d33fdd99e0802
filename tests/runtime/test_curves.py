"""Each curve is compared, draw by draw, with its formula evaluated in NumPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, special, stats

import jagslite
from jagslite.errors import UsageError
from jagslite.results.run_protocols.plots import CurveRequest
from jagslite.runtime.curves import scenarios

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.JagsliteWarning")

RNG = np.random.default_rng(3)
X, W, Y = RNG.uniform(1, 5, 80), RNG.normal(2, 1, 80), RNG.normal(0, 1, 80)
GROUP = np.repeat([1, 2, 3, 2], 20)
COUNTS = RNG.poisson(2, 80)
DATA = {"x": X, "w": W, "y": Y, "g": GROUP}
NORMAL = "for (i in 1:80) { y[i] ~ dnorm(mu[i], 1) }"


def sample_model(body, data, data_block="", draw_count=20):
    text = f"{data_block} model {{ {body}\n for (k in 1:8) {{ b[k] ~ dnorm(0, 4) }} }}"
    return jagslite.sample(text, data, chains=1, warmup=20, draws=draw_count, seed=1, cores=1)


def compute_curves(fit, name="y", x="x", group_by=None, at=None, predictive=False):
    return fit.run.compute_curves(CurveRequest(name, x, group_by, at or {}, None, predictive))


def get_columns(fit, name="b"):
    """Return the draws of `name` as (element, draw, 1), to broadcast against a grid."""
    return fit[name][0].reshape(20, -1).T[:, :, None]


def assert_curve(fit, formula, tolerance=1e-9, **options):
    (curve,) = compute_curves(fit, **options).curves
    expected = formula(get_columns(fit), curve.x)
    np.testing.assert_allclose(curve.draws, expected, atol=tolerance)


def compute_centered_response(b, x):
    return b[0] + b[1] * (x - X.mean()) / X.std(ddof=1) + b[2] * W.mean()


@pytest.mark.parametrize(
    ("relations", "data_block"),
    [
        ("for (i in 1:80) { mu[i] <- b[1] + b[2] * (x[i] - mean(x[])) / sd(x) + b[3] * w[i] }", ""),
        ("mu <- b[1] + b[2] * (x - mean(x)) / sd(x) + b[3] * w", ""),
        ("z[1:80] <- (x[1:80] - mean(x)) / sd(x)  mu <- b[1] + b[2] * z + b[3] * w", ""),
        (
            "for (i in 1:80) { Z[i, 1] <- 1  Z[i, 2] <- (x[i] - mean(x)) / sd(x)  Z[i, 3] <- w[i] }"
            " mu <- Z %*% b[1:3]",
            "",
        ),
        (
            "for (i in 1:80) { mu[i] <- inprod(c(1, z[i], w[i]), b[1:3]) }",
            "data { z <- (x - mean(x)) / sd(x) }",
        ),
    ],
)
def test_centering_keeps_its_fitted_value(relations, data_block):
    fit = sample_model(f"{relations} {NORMAL}", DATA, data_block)
    assert_curve(fit, compute_centered_response)
    assert_curve(fit, compute_centered_response, name="mu")


@pytest.mark.parametrize("seed", range(4))
def test_design_matrix_columns_follow_their_sources(seed):
    def build_design(x, w):
        columns = [1, x, (x - 2) ** 2, np.log(x), w, w**2, x * w, x > 3]
        return np.column_stack(np.broadcast_arrays(*columns))[:, order].astype(float)

    order = np.random.default_rng(seed).permutation(8)
    body = f"for (i in 1:80) {{ mu[i] <- inprod(D[i, ], b) }} {NORMAL}"
    fit = sample_model(body, {"D": build_design(X, W), "y": Y})
    x_name, w_name = (f"D[, {list(order).index(k) + 1}]" for k in (1, 4))
    (curve,) = compute_curves(fit, x=x_name, at={w_name: 0.5}).curves
    is_clear = np.abs(curve.x - 3) > 0.2  # the data locate the step only between two points
    expected = fit["b"][0] @ build_design(curve.x, 0.5).T
    np.testing.assert_allclose(curve.draws[:, is_clear], expected[:, is_clear], atol=1e-8)


def test_spline_basis_follows_an_unused_column_and_a_correlated_column_does_not(monkeypatch):
    def build_basis(x):
        knots = [1, 1, 1, 1, 2, 3, 4, 5, 5, 5, 5]
        return interpolate.BSpline.design_matrix(x, knots, 3).toarray()

    def compute_response(b, x):
        return b[:7, :, 0].T @ build_basis(x).T + b[7] * correlated.mean()

    correlated = X + 0.02 * W
    data = {"B": build_basis(X), "x": X, "v": correlated, "y": Y}
    fit = sample_model(f"mu <- B %*% b[1:7] + b[8] * v {NORMAL}", data)
    assert_curve(fit, compute_response, 0.01)
    monkeypatch.setattr(scenarios, "find_derivations", lambda *_: [])
    with pytest.raises(AssertionError):
        assert_curve(fit, compute_response, 0.01)


def test_binomial_counts_with_different_sizes_become_proportions():
    sizes = COUNTS + np.arange(80) % 3
    body = "for (i in 1:80) { y[i] ~ dbin(p[i], n[i])  logit(p[i]) <- b[1] + b[2] * x[i] }"
    fit = sample_model(body, {"x": X, "y": COUNTS, "n": sizes})
    assert_curve(fit, lambda b, x: special.expit(b[0] + b[1] * x))
    assert_curve(fit, lambda b, x: 50 * special.expit(b[0] + b[1] * x), at={"n": 50})
    for name in ("y", "p"):
        observed = compute_curves(fit, name).curves[0].observed_y
        np.testing.assert_allclose(observed, COUNTS[sizes > 0] / sizes[sizes > 0])


@pytest.mark.parametrize(
    ("effect", "prior"),
    [("u[g[i]]", "dnorm(b[3], pow(s, -2))"), ("(b[3] + s * u[g[i]])", "dnorm(0, 1)")],
)
def test_random_effect_is_at_its_mean_and_offset_is_typical(effect, prior):
    fit = sample_model(
        f"for (i in 1:80) {{ y[i] ~ dpois(exp(log(e[i]) + b[2] * x[i] + {effect})) }}"
        f" for (j in 1:3) {{ u[j] ~ {prior} }} s ~ dunif(0, 2)",
        {"x": X, "y": COUNTS, "g": GROUP, "e": np.exp(W / 4)},
    )
    assert_curve(fit, lambda b, x: np.exp(W / 4).mean() * np.exp(b[1] * x + b[2]))
    assert_curve(fit, lambda b, x: np.exp(b[1] * x + b[2]), at={"e": 1})


def test_text_groups_have_their_own_curves_after_loading(tmp_path):
    frame = pd.DataFrame({"x": X, "y": Y, "g": np.array(["ash", "elm", "oak"])[GROUP - 1]})
    sample_model(
        "for (i in 1:80) { y[i] ~ dnorm(a[g[i]] + b[g[i]] * x[i], 1) }"
        " for (j in 1:3) { a[j] ~ dnorm(b[8], 1) }",
        frame,
    ).save(tmp_path / "run.fit")
    fit = jagslite.load(tmp_path / "run.fit")
    a, b, curves = get_columns(fit, "a"), get_columns(fit), compute_curves(fit, group_by="g").curves
    assert [curve.label for curve in curves] == ["ash", "elm", "oak"]
    for index, curve in enumerate(curves):
        np.testing.assert_allclose(curve.draws, a[index] + b[index] * curve.x)
        np.testing.assert_array_equal(curve.observed_y, Y[index + 1 == GROUP])
    assert_curve(fit, lambda b, x: a[2] + b[2] * x, at={"g": "oak"})
    assert_curve(fit, lambda b, x: b[7] + b[1] * x)
    assert compute_curves(fit).conditions == ["g = elm", "a at its mean"]


def test_occupancy_follows_a_site_covariate_through_an_index():
    sites = np.arange(80) // 4 + 1
    fit = sample_model(
        "for (s in 1:20) { z[s] ~ dbern(psi[s])  logit(psi[s]) <- b[1] + b[2] * x[s] }"
        " for (i in 1:80) { y[i] ~ dbern(z[site[i]] * ilogit(b[3] * w[i])) }",
        {"x": X[:20], "w": W, "site": sites, "y": 1 * (Y > 0.5)},
    )
    for name in ("psi", "z"):
        assert_curve(fit, lambda b, x: special.expit(b[0] + b[1] * x), name=name)
    assert_curve(fit, lambda b, x: special.expit(b[0] + b[1] * x) * special.expit(b[2] * W.mean()))
    np.testing.assert_array_equal(compute_curves(fit).curves[0].observed_x, X[sites - 1])


def test_mixture_component_is_summed_out():
    fit = sample_model(
        "for (i in 1:80) { z[i] ~ dcat(c(1, 3))  y[i] ~ dnorm(b[z[i]] * x[i]^z[i], 1) }",
        {"x": X, "y": Y},
    )
    assert_curve(fit, lambda b, x: 0.25 * b[0] * x + 0.75 * b[1] * x**2)


def test_truncated_response_has_its_truncated_mean():
    fit = sample_model("for (i in 1:80) { y[i] ~ dnorm(b[1] * x[i], 1) T(-4, ) }", DATA)
    assert_curve(fit, lambda b, x: stats.truncnorm.mean(-4 - b[0] * x, np.inf, b[0] * x), 1e-3)


def test_random_walk_is_followed_through_time():
    fit = sample_model(
        f"mu[1] ~ dnorm(0, 1)  for (t in 2:80) {{ mu[t] ~ dnorm(mu[t - 1], 9) }} {NORMAL}",
        {"y": Y, "year": 1900 + np.arange(80)},
    )
    for name in ("y", "mu"):
        for x in ("year", "i"):
            assert_curve(fit, lambda *_: fit["mu"][0], name=name, x=x)


@pytest.mark.parametrize(
    "effects",
    ["for (j in 1:2) { u[i, j] ~ dnorm(0, 1 / 1.5) }", "u[i, 1:2] ~ dmnorm.vcov(c(0, 0), S)"],
)
def test_predictions_add_the_variances_of_effects_and_response(effects):
    fit = sample_model(
        f"for (i in 1:80) {{ {effects}  y[i] ~ dnorm(b[1] * x[i] + u[i, 1] + u[i, 2], 1) }}",
        DATA | {"S": [[1, 0.5], [0.5, 1]]},
        draw_count=1000,
    )
    (curve,) = compute_curves(fit, predictive=True).curves
    squares = (curve.predictions - curve.draws) ** 2
    assert abs(squares.mean() - 4) < 4 * 4 * np.sqrt(2 / len(squares))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("y", {}, "needs `x`"),
        ("y", {"x": "xx"}, "not a data column"),
        ("y", {"x": "mu"}, "is not data"),
        ("x", {"x": "w"}, "no relation defines"),
        ("b[1]", {"x": "x"}, "has 1"),
        ("y", {"x": "x", "group_by": "x"}, "different covariates"),
        ("y", {"x": "x", "at": {"g": 9}}, "occurs in the data"),
        ("y", {"x": "x", "at": {"w": "high"}}, "must be a number"),
        ("y", {"x": "x", "line_count": -1}, "must be an integer"),
        ("y", {"x": "x", "lines": 3}, "no option `lines`"),
        ("mu", {"x": "x", "predictive": True}, "that `~` defines"),
    ],
)
def test_invalid_curve_arguments_raise_usage_error(name, options, message):
    fit = sample_model(f"for (i in 1:80) {{ mu[i] <- b[g[i]] * x[i] + w[i] }} {NORMAL}", DATA)
    with pytest.raises(UsageError, match=message):
        fit.plot("curve", name, **options)


def test_curve_plot_has_lines_or_a_band_over_the_data(tmp_path):
    fit = sample_model("for (i in 1:80) { y[i] ~ dnorm(b[1] * x[i], 1) }", DATA)
    (axes,) = fit.plot("curve", "y", tmp_path / "a.png", x="x", line_count=20).axes
    np.testing.assert_array_equal(axes.collections[0].get_offsets(), np.column_stack([X, Y]))
    ends = [line.get_ydata()[-1] for line in axes.lines]
    np.testing.assert_allclose(ends, fit["b[1]"][0] * X.max())
    (axes,) = fit.plot("curve", path=tmp_path / "a.png", x="x", x_values=[0, 10]).axes
    band = axes.collections[1].get_paths()[0].vertices
    expected = np.quantile(10 * fit["b[1]"], (0.025, 0.975))
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 10, 1]), expected)


def test_curve_of_a_derived_node_has_the_labels_of_its_groups(tmp_path):
    text = """model {
      for (i in 1:6) { mu[i] <- a[arm[i]] + b * x[i]; y[i] ~ dnorm(mu[i], 1) }
      for (k in 1:2) { a[k] ~ dnorm(0, 0.01) }
      b ~ dnorm(0, 0.01)
    }"""
    data = {"arm": [1, 2] * 3, "x": np.arange(6.0), "y": np.arange(6.0) / 3}
    fit = jagslite.sample(text, data, labels={"a": ["placebo", "drug"]}, seed=1)
    fit = fit.derive_nodes("u ~ dnorm(0, 1)")
    fit = fit.derive_nodes("for (i in 1:6) { r[i] <- c * exp(mu[i]) + u }", {"c": 2})
    fit.save(tmp_path / "a.fit")
    run, request = (
        jagslite.load(tmp_path / "a.fit").run,
        CurveRequest("r", "x", None, {}, None, False),
    )
    curves = run.compute_curves(request._replace(group_by="arm")).curves
    assert [curve.label for curve in curves] == ["placebo", "drug"]
    expected = 2 * np.exp(fit.pool_chains("a[2]")[:, None] + np.outer(fit["b"], curves[1].x))
    expected += fit.pool_chains("u")[:, None]
    np.testing.assert_allclose(curves[1].draws, expected)
    for value in "drug", 2:
        selected = run.compute_curves(request._replace(at={"arm": value}))
        np.testing.assert_allclose(selected.curves[0].draws, expected)
        assert selected.conditions == ["arm = drug"]
        (curve,) = run.compute_curves(request._replace(name="y", at={"arm": value})).curves
        assert curve.observed_x.tolist() == [1, 3, 5]
    assert run.compute_curves(request._replace(x="arm")).x_labels == ("placebo", "drug")
    assert list(fit.check_predictive(group_by="arm").groups.index) == ["placebo", "drug"]
