"""Joint shifts, scalings and reflections along directions that the predictors do not see."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jagslite
from jagslite.planner import planner
from jagslite.planner.analysis import invariances
from jagslite.planner.rules import invariance_moves
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    compute_normal_log_density,
    define_case,
    patch_arguments,
    patch_return_value,
    reload_module,
)

COUNT = REFERENCE_DRAW_COUNT
RATINGS = np.array([[1.2, 0.4, 1.5, -0.2], [-0.9, -1.1, 0.1, 0.6], [0.3, 1.0, -0.4, 0.2]])
ANSWERS = np.array([[1, 1, 0], [0, 1, 0], [1, 1, 1]])
COVARIATE = [1.0, -1.0, 3.0]
REASON = "shift or scale together"


@pytest.fixture
def moves(monkeypatch):
    """Enable the moves for a model of any size, and return the list that receives them."""
    config = planner.DEFAULT_CONFIG
    limits = replace(
        config.symmetries, min_invariance_variable_count=1, min_invariance_operand_count=1
    )
    config = replace(config, symmetries=limits, max_small_block_size=0)
    monkeypatch.setattr(planner, "DEFAULT_CONFIG", config)
    selected = []

    def record_moves(pairs):
        pairs = list(pairs)
        selected.extend(move for move, _ in pairs)
        return iter(pairs)

    patch_return_value(monkeypatch, invariance_moves, "_iterate_moves", record_moves)
    return selected


def list_kinds(moves):
    return sorted(type(move).__name__ for move in moves)


@define_case(
    """for (i in 1:3) { f[i] ~ dnorm(0, tau)  for (j in 1:4) { y[i, j] ~ dnorm(l[j] * f[i], 1) } }
    l[1] <- 1  for (j in 2:4) { l[j] ~ dnorm(0.3, 1) }  tau ~ dgamma(3, 3)""",
    {"f": "Gaussian block", "tau": "conjugate gamma"},
    y=RATINGS,
)
def anchored_factor(rng):
    tau, loadings = rng.gamma(3, 1 / 3, COUNT), rng.normal(0.3, 1, (COUNT, 4))
    f, loadings[:, 0] = rng.normal(size=(COUNT, 3)) / np.sqrt(tau[:, None]), 1
    log_weights = compute_normal_log_density(RATINGS, f[:, :, None] * loadings[:, None]).sum(axis=1)
    return log_weights, {"tau": tau, "f": f, "l": loadings}


@define_case(
    """for (i in 1:3) {
      t[i] ~ dnorm(0, 1)  a[i] ~ dunif(0.2, 3)  b[i] ~ dnorm(m, pow(s, -2))
      for (j in 1:3) { y[i, j] ~ dbern(ilogit(a[j] * (t[i] - b[j]))) }
    } m ~ dnorm(0.5, 1)  s ~ dunif(0, 2)""",
    {"t": "NUTS"},
    y=ANSWERS,
)
def item_response(rng):
    t, a = rng.normal(size=(COUNT, 3)), rng.uniform(0.2, 3, (COUNT, 3))
    m, s = rng.normal(0.5, 1, COUNT), rng.uniform(0, 2, COUNT)
    b = rng.normal(m[:, None], s[:, None], (COUNT, 3))
    logits = (2 * ANSWERS - 1) * a[:, None] * (t[:, :, None] - b[:, None])
    return special.log_expit(logits).sum(axis=(1, 2)), {"t": t, "a": a, "b": b, "m": m, "s": s}


@define_case(
    """for (i in 1:3) {
      for (k in 1:2) { u[k, i] ~ dnorm(0, pow(s[k], -2)) }
      for (j in 1:3) { y[i, j] ~ dbern(ilogit(c[1] + c[2] * x[i] + u[1, i] + u[2, j])) }
    } for (k in 1:2) { c[k] ~ dnorm(0, 0.5)  s[k] ~ dunif(0, 3) }""",
    {"u": "NUTS"},
    y=ANSWERS,
    x=COVARIATE,
)
def crossed_effects(rng):
    c, s = rng.normal(0, np.sqrt(2), (COUNT, 2)), rng.uniform(0, 3, (COUNT, 2))
    u = rng.normal(size=(COUNT, 2, 3)) * s[:, :, None]
    logits = (c[:, :1] + c[:, 1:] * COVARIATE + u[:, 0])[:, :, None] + u[:, 1, None]
    return special.log_expit((2 * ANSWERS - 1) * logits).sum(axis=(1, 2)), {"c": c, "s": s, "u": u}


@define_case(
    """for (i in 1:3) {
      for (k in 1:2) { u[k, i] ~ dnorm(0, 1 / p[k]) }
      for (j in 1:3) { y[i, j] ~ dbern(ilogit(c + u[1, i] + u[2, j])) }
    } c ~ dnorm(0, 1)  p ~ ddirch(alpha)""",
    {"p": "NUTS"},
    y=ANSWERS,
    alpha=[2, 2, 2],
)
def simplex_variances(rng):
    c, p = rng.normal(size=COUNT), rng.dirichlet([2, 2, 2], COUNT)
    u = rng.normal(size=(COUNT, 2, 3)) * np.sqrt(p[:, :2, None])
    logits = (c[:, None] + u[:, 0])[:, :, None] + u[:, 1, None]
    return special.log_expit((2 * ANSWERS - 1) * logits).sum(axis=(1, 2)), {"c": c, "p": p, "u": u}


@define_case(
    """for (i in 1:3) { u[i] ~ dnorm(0.5, pow(s, -2))
      for (j in 1:3) { y[i, j] ~ dbern(ilogit(exp(c * j) * (u[i] - mean(u) + 0.2))) }
    } c ~ dnorm(0, 4)  s ~ dunif(0, 3)""",
    {"u": "NUTS"},
    y=ANSWERS,
)
def centered_effects(rng):
    c, s = rng.normal(0, 0.5, COUNT), rng.uniform(0, 3, COUNT)
    u = rng.normal(0.5, s[:, None], (COUNT, 3))
    effects = u - u.mean(axis=1, keepdims=True) + 0.2
    logits = effects[:, :, None] * np.exp(c[:, None, None] * [1, 2, 3])
    return special.log_expit((2 * ANSWERS - 1) * logits).sum(axis=(1, 2)), {"c": c, "s": s, "u": u}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (anchored_factor, ["Reflection", "Scaling"]),
        (item_response, ["Scaling", "Shear"]),
        (crossed_effects, ["Shear"] * 3),  # 2 with the intercept, and 1 with the slope of x
        (centered_effects, ["Shear"]),
        (simplex_variances, ["Shear"] * 2),  # scaling one element of p would leave the simplex
    ],
)
def test_posterior_matches_importance_sampling(moves, case, expected):
    assert REASON in str(assert_posterior_matches(case).plan)
    assert list_kinds(moves) == expected


@pytest.mark.parametrize("case", [anchored_factor, item_response])
def test_wrong_determinant_is_detected(moves, monkeypatch, case):
    patch_return_value(monkeypatch, invariance_moves, "_compute_log_determinant", lambda t: 0.0 * t)
    assert_posterior_differs(case)


def test_wrong_determinant_of_the_centered_scale_update_is_detected(moves, monkeypatch):
    patch_return_value(monkeypatch, invariance_moves, "_compute_log_determinant", lambda t: 0.0 * t)
    assert_posterior_differs(crossed_effects)
    assert list_kinds(moves) == ["Shear"] * 3  # which have no determinant


def test_omitting_a_changed_predictor_is_detected(moves, monkeypatch):
    def declare_all_unchanged(masks):
        is_read, is_unchanged = masks
        return is_read, is_unchanged | is_read

    patch_return_value(monkeypatch, invariances, "find_invariant_predictors", declare_all_unchanged)
    assert_posterior_differs(crossed_effects)


def test_shifting_an_array_whose_mean_the_data_read_is_detected(moves, monkeypatch):
    def reference(rng):
        u = rng.normal(size=(COUNT, 3))
        logits = (2 * ANSWERS - 1) * (u - 0.1 * u.mean(axis=1, keepdims=True))[:, :, None]
        return special.log_expit(logits).sum(axis=(1, 2)), {"u": u}

    text = """for (i in 1:3) { u[i] ~ dnorm(0, 1)  d[i] <- u[i] - 0.1 * mean(u)
      for (j in 1:3) { y[i, j] ~ dbern(ilogit(d[i])) } }"""
    case = define_case(text, {"u": "NUTS"}, y=ANSWERS)(reference)
    assert_posterior_matches(case)
    assert not moves

    reload_module(monkeypatch, invariance_moves, "centered_arrays")._RELATIVE_TOLERANCE = 0.9
    assert_posterior_differs(case)


def test_wrong_reflection_probability_is_detected(moves, monkeypatch):
    patch_arguments(monkeypatch, invariance_moves, "_select_sign", lambda u, r: (u, 0.0 * r))
    assert_posterior_differs(anchored_factor)


def test_restored_chain_continues(moves):
    assert_restored_chain_continues(item_response.build_model())


@define_case(
    """for (i in 1:40) { f[i] ~ dgamma(a, 1)  for (j in 1:3) { y[i, j] ~ dpois(l[j] * f[i]) } }
    for (j in 1:3) { l[j] ~ dgamma(2, 2) }  a ~ dgamma(1, 1000)""",
    {"f": "conjugate gamma"},
    y=np.pad(ANSWERS, ((0, 37), (0, 0))),
)
def underflowing_scores(rng):
    a, loadings = rng.gamma(1, 1e-3, (COUNT, 1)), rng.gamma(2, 0.5, (COUNT, 3))
    totals, log_rate = ANSWERS.sum(axis=1), np.log1p(loadings.sum(axis=1))
    log_weights = (special.gammaln(a + totals) - special.gammaln(a)).sum(axis=1)
    log_weights += np.log(loadings) @ ANSWERS.sum(axis=0) - (40 * a[:, 0] + totals.sum()) * log_rate
    return log_weights, {"l": loadings}


def test_values_that_underflow_under_an_unknown_shape_are_not_scaled(moves):
    assert_posterior_matches(underflowing_scores)


def test_nuts_block_within_a_repeated_cycle_gets_no_move(moves):
    text = """model { c ~ dnorm(3, 1)  s ~ dunif(0, 1)  for (t in 1:60) {
      u[t] ~ dnorm(0, pow(s, -2))  n[t] ~ dpois(exp(c + u[t]))  m[t] ~ dbin(0.5, n[t])
      y[t] ~ dnorm(m[t], 0.1)  z[t] ~ dnorm(n[t], 0.1)
    } }"""
    data = {"y": np.full(60, 10), "z": np.full(60, 20)}
    plan = str(jagslite.Model(text, data, chains=1).plan)
    assert "count moves" in plan and "NUTS" in plan
    assert REASON not in plan  # its coordinates would be stale after a move


@pytest.mark.parametrize(
    "predictor",
    [
        "c * x[j] + u[i]",  # the covariate varies within each group
        "c + u[i] * u[i]",
        "c + exp(u[i])",
        "c * u[i] * v[j]",
    ],
)
def test_predictors_without_an_invariance_get_no_move(moves, predictor):
    text = f"""model {{ c ~ dnorm(0, 1)  for (i in 1:3) {{ u[i] ~ dnorm(0, 1)  v[i] ~ dnorm(1, 1)
      for (j in 1:3) {{ y[i, j] ~ dbern(ilogit({predictor})) }} }} }}"""
    data = {"y": ANSWERS} | ({"x": [1.0, 2.0, 4.0]} if "x[" in predictor else {})
    assert REASON not in str(jagslite.Model(text, data, chains=1).plan)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 3))
def test_each_factor_of_a_random_design_has_an_exact_scaling(seed, factor_count):
    rng = np.random.default_rng(seed)
    text = """model {
      for (r in 1:60) { y[r] ~ dpois(exp(w[r] * inprod(f[i[r], ], l[j[r], ]))) }
      for (k in 1:K) {
        for (n in 1:5) { f[n, k] ~ dnorm(0, 1) }  for (n in 1:3) { l[n, k] ~ dt(0, 1, 4) }
      }
    }"""
    cells = rng.permutation(60) % 15
    data = {"y": rng.poisson(1, 60), "w": rng.uniform(0.5, 1, 60), "K": factor_count}
    model = jagslite.Model(text, data | {"i": cells // 3 + 1, "j": cells % 3 + 1}, chains=1)
    joint = model._compiled.joint
    limits = planner.DEFAULT_CONFIG.symmetries
    predictors, is_movable = (
        invariances.find_predictors(joint, limits),
        np.ones(len(joint.dag), bool),
    )
    candidates = invariances.iterate_candidates(joint, predictors, is_movable, limits)
    scalings = [move for move in candidates if isinstance(move, invariances.Scaling)]
    assert [len(move.variables) for move in scalings] == [8] * factor_count
    for move in scalings:
        assert invariances.find_invariant_predictors(joint.dag, predictors, move)[1].all()


def test_fixed_loading_does_not_hold_a_chain_in_the_mirror_mode():
    rng = np.random.default_rng(0)
    loadings, scores = np.array([1, 0.8, 1.2, 0.9, 1.1]), rng.normal(size=500)
    text = """model {
      for (i in 1:500) {
        f[i] ~ dnorm(0, tau)  for (j in 1:5) { y[i, j] ~ dnorm(l[j] * f[i], e[j]) }
      }
      l[1] <- 1  for (j in 2:5) { l[j] ~ dnorm(0, 0.01) }
      for (j in 1:5) { e[j] ~ dgamma(1, 0.5) }  tau ~ dgamma(1, 0.5)
    }"""
    data = {"y": np.outer(scores, loadings) + rng.normal(0, 0.7, (500, 5))}
    inits = {"l": np.append(np.nan, -8 * loadings[1:]), "f": -scores / 8, "tau": 64}
    fit = jagslite.sample(text, data, inits=inits, chains=2, warmup=20, draws=1000, seed=1)
    summary = fit.summary("l").iloc[1:]
    assert (np.abs(summary["mean"] - loadings[1:]) < 4 * summary["sd"]).all()


@pytest.mark.parametrize(("intercept", "has_shift"), [("m + ", True), ("", False)])
def test_sample_of_many_predictors_decides_whether_all_are_expanded(intercept, has_shift):
    rng = np.random.default_rng(0)
    data = {"y": rng.poisson(2, 5000), "g": rng.integers(1, 31, 5000), "x": rng.normal(size=5000)}
    text = f"""model {{ m ~ dnorm(0, 1) b ~ dnorm(0, 1) s ~ dunif(0, 1)
      for (j in 1:30) {{ a[j] ~ dnorm(0, 1 / s^2) }}
      for (i in 1:5000) {{ y[i] ~ dpois(exp({intercept}a[g[i]] + b * x[i])) }} }}"""
    joint = jagslite.Model(text, data, chains=1)._compiled.planner_state.joint
    predictors = invariances.find_predictors(joint, planner.DEFAULT_CONFIG.symmetries)
    assert len(predictors.nodes) == 5000 * has_shift
