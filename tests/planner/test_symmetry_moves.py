"""Sign switches and label swaps: which models get them, and that they keep the posterior."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.ir.expr import Expr
from jagslite.planner.analysis.sign_symmetry import find_sign_groups
from jagslite.planner.analysis.stick_breaking import find_stick_breaking_mixtures
from jagslite.planner.rules import symmetry_moves
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
    patch_return_value,
)

COUNT = REFERENCE_DRAW_COUNT
_rng = np.random.default_rng(3)
Y = _rng.normal(np.outer(_rng.normal(size=30), [0.1, 1.5, -1.2]), 0.5).round(2)
FACTOR_MODEL = """for (i in 1:30) { f[i] ~ dnorm(0, 1)
    for (j in 1:3) { y[i, j] ~ dnorm(a[j] * f[i], 4) } }
    a[2] ~ dnorm(0, 1)  a[3] ~ dnorm(0, 1)  a[1] ~ """


def draw_loadings(rng, first_prior):
    """Integrate the scores, and draw the loadings uniformly from a box around each mode."""
    a = rng.uniform([-0.6, 0.7, -2.6], [0.6, 2.9, -0.5], (COUNT, 3))
    a[:, 1:] *= rng.choice([-1, 1], (COUNT, 1))
    precision = 1 + 4 * (a * a).sum(axis=1)
    log_likelihood = 8 * ((a @ (Y.T @ Y)) * a).sum(axis=1) / precision - 15 * np.log(precision)
    log_prior = first_prior.logpdf(a[:, 0]) + stats.norm.logpdf(a[:, 1:]).sum(axis=1)
    return log_prior + log_likelihood, {"a": a}


@define_case(FACTOR_MODEL + "dnorm(0, 1)", {}, y=Y)
def draw_exact_symmetry(rng):
    return draw_loadings(rng, stats.norm(0, 1))


@define_case(FACTOR_MODEL + "dnorm(1, 4)", {}, y=Y)
def draw_shifted_prior(rng):
    return draw_loadings(rng, stats.norm(1, 0.5))


@define_case(FACTOR_MODEL + "dnorm(0, 1) T(0,)", {}, y=Y)
def draw_truncated_loading(rng):
    return draw_loadings(rng, stats.halfnorm())


MIXTURE_DATA = np.array([-5.2, -4.9, -5.1, -4.7, -5.0, 4.8, 5.3])
STICKS = """for (k in 1:3) { v[k] ~ dbeta(1, 1.5) }
    w[1] <- v[1]
    for (k in 2:3) { w[k] <- v[k] * prod(1 - v[1:(k - 1)]) }
    w[4] <- 1 - sum(w[1:3])"""
MIXTURE = """for (k in 1:4) { mu[k] ~ dnorm(0, 0.04) }
    for (i in 1:7) { z[i] ~ dcat(w[])  y[i] ~ dnorm(mu[z[i]], 16) }"""


@define_case(f"{STICKS} {MIXTURE}", {}, y=MIXTURE_DATA)
def draw_stick_breaking(rng):
    """Enumerate the allocations, given which the means and the fractions are conjugate."""
    z = np.array(list(itertools.product(range(4), repeat=7)))
    is_member = z[:, :, None] == np.arange(4)
    counts, totals = is_member.sum(axis=1), MIXTURE_DATA @ is_member
    precision, later = 0.04 + 16 * counts, (7 - counts.cumsum(axis=1))[:, :3]
    log_weights = (128 * totals**2 / precision - 0.5 * np.log(precision)).sum(axis=1)
    log_weights += special.betaln(1 + counts[:, :3], 1.5 + later).sum(axis=1)
    k = rng.choice(len(z), COUNT, p=special.softmax(log_weights))
    mu = rng.normal(16 * totals[k] / precision[k], precision[k] ** -0.5)
    return 0.0, {"z": z[k] + 1.0, "v": rng.beta(1 + counts[k, :3], 1.5 + later[k]), "mu": mu}


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        (draw_exact_symmetry, "switched at random"),
        (draw_shifted_prior, "switches of sign are proposed"),
        (draw_truncated_loading, "switches of sign are proposed"),
        (draw_stick_breaking, "swap their labels"),
    ],
)
def test_posterior_matches_the_reference(case, phrase):
    assert phrase in str(assert_posterior_matches(case).plan)


def test_random_signs_under_an_asymmetric_prior_are_detected(monkeypatch):
    def declare_exact(groups):
        return [group._replace(is_exact=True) for group in groups]

    patch_return_value(monkeypatch, symmetry_moves, "find_sign_groups", declare_exact)
    assert_posterior_differs(draw_truncated_loading)


def test_a_label_swap_that_is_no_involution_is_detected(monkeypatch):
    def repeat_first_stick(components):
        return components._replace(sticks=components.sticks[[0, 0, 0]])

    patch_return_value(monkeypatch, symmetry_moves, "Components", repeat_first_stick)
    assert_posterior_differs(draw_stick_breaking)


def build_joint(text, **data):
    return jagslite.Model(f"model {{ {text} }}", data, chains=1, seed=1)._compiled.joint


TWO_FACTORS = """for (i in 1:30) { for (j in 1:3) { y[i, j] ~ dnorm(m[j] + %s, tau) } }
    for (j in 1:3) { m[j] ~ dnorm(0, 1)  for (k in 1:2) { a[j, k] ~ %s } }
    for (k in 1:2) { s[k] ~ dunif(0, 2)  b[k] ~ dnorm(0, 1)  f[1, k] ~ dnorm(0, 1)
        for (i in 2:30) { f[i, k] ~ %s } }
    tau ~ dgamma(1, 1)"""
PRODUCT, NORMAL = "inprod(a[j, ], f[i, ])", "dnorm(0, 1)"


@pytest.mark.parametrize(
    ("mean", "loading", "score", "expected"),
    [
        (PRODUCT, NORMAL, NORMAL, [(33, True)] * 2),
        (PRODUCT, "dunif(-3, 3)", "dt(0, 1, 4)", [(33, True)] * 2),
        (PRODUCT, "dnorm(b[k], s[k])", NORMAL, [(34, True)] * 2),
        (PRODUCT, NORMAL, "dnorm(b[k] * f[i - 1, k], 1)", [(33, True)] * 2),
        (PRODUCT, NORMAL, "dnorm(0.5 * f[i - 1, k], 1)", [(33, True)] * 2),
        (PRODUCT, "dunif(-1, 3)", NORMAL, [(33, False)] * 2),
        (PRODUCT, "dnorm(1, 1)", NORMAL, [(33, False)] * 2),
        ("a[j, 1] * (f[i, 1] - a[j, 2])", NORMAL, NORMAL, [(36, True)]),
        ("s[1] * a[j, 1] * f[i, 1]", NORMAL, NORMAL, [(33, True)]),
        (PRODUCT, "dnorm(5, 1)", NORMAL, []),
        (PRODUCT, "dlnorm(0, 1)", NORMAL, []),
        ("f[i, 1] + a[j, 1] * f[i, 1]", NORMAL, NORMAL, []),
        ("a[j, 1] * exp(f[i, 1])", NORMAL, NORMAL, []),
        ("a[j, 1] * (f[i, 1] - 2)", NORMAL, NORMAL, []),
        ("s[1] * f[i, 1]", NORMAL, NORMAL, []),
    ],
)
def test_sign_groups_follow_the_structure(mean, loading, score, expected):
    joint = build_joint(TWO_FACTORS % (mean, loading, score), y=Y)
    groups = find_sign_groups(joint)
    sizes = [(len(group.variables), group.is_exact) for group in groups]
    assert sizes == expected


@pytest.mark.parametrize("seed", range(25))
def test_an_exact_group_leaves_the_density_unchanged(seed):
    rng = np.random.default_rng(seed)
    priors = ["dnorm(0, 1)"] * 6 + ["dnorm(1, 1)", "dunif(-2, 2)", "ddexp(0, 1)", "dexp(1)"]
    lines = [f"x{k} ~ {rng.choice(priors)}" for k in range(6)]
    lines += ["x6 ~ dnorm(x0 * x2, 1)", "p ~ dnorm(0, 1)", "q ~ dnorm(0, 1)"]
    forms = ["x{} * x{}"] * 4 + ["x{} * (x{} + x{})", "x{} * x{} * x{}", "x{} * abs(x{})"]
    terms = [rng.choice(forms).format(*rng.permutation(7)) for _ in range(3)]
    text = f"model {{ {'  '.join(lines)}  y ~ dnorm(p * q + {' + '.join(terms)}, 1) }}"
    compiled = jagslite.Model(text, {"y": 1.0}, chains=1, seed=1)._compiled
    dag = compiled.joint.dag
    variables = np.concatenate([factor.x.refs for factor in compiled.joint.latent])
    density, x = compiled.planner_state.log_density.terms.build_sum(), rng.random(len(variables))
    groups = [group for group in find_sign_groups(compiled.joint) if group.is_exact]
    assert groups
    for group in groups:
        signs = np.where(np.isin(variables, group.variables), -1, 1)
        values = [evaluate(density, Expr(dag, variables), each)[0] for each in (x, signs * x)]
        assert values[0] == pytest.approx(values[1])


def test_a_chain_leaves_a_mirror_mode():
    rng = np.random.default_rng(0)
    scores, loadings = rng.normal(size=60), np.array([1.0, 2, 2, -2, 2, -2, 2, 2])
    y = rng.binomial(1, special.expit(np.outer(scores, loadings)))
    text = """model { a[1] ~ dnorm(0, 1) T(0,)  for (j in 2:8) { a[j] ~ dnorm(0, 0.25) }
        for (i in 1:60) { f[i] ~ dnorm(0, 1)
            for (j in 1:8) { y[i, j] ~ dbern(ilogit(a[j] * f[i])) } } }"""
    inits = {"a": np.append(0.05, -loadings[1:]), "f": -scores}
    model = jagslite.Model(text, {"y": y}, inits, chains=1, seed=1)
    model.update(200)
    assert model.sample(200, "a", check=False)["a[2]"].mean() > 1


@pytest.mark.parametrize(
    "weights",
    [
        "w[1:4] ~ ddirch(rep(1, 4))",
        "for (k in 1:4) { w[k] ~ dbeta(1, 1) }",
        "for (k in 1:3) { v[k] ~ dbeta(1, 1)  w[k] <- v[k] / 3 }  w[4] <- 1 - sum(w[1:3])",
    ],
)
def test_other_mixtures_keep_their_labels(weights):
    assert not find_stick_breaking_mixtures(build_joint(f"{weights} {MIXTURE}", y=MIXTURE_DATA))


def test_a_recursion_for_the_weights_is_recognized():
    weights = """for (k in 1:4) { v[k] ~ dbeta(1, 2)  tau[k] ~ dgamma(1, 1) }  w[1] <- v[1]
        for (k in 2:4) { w[k] <- v[k] * (1 - v[k - 1]) * w[k - 1] / v[k - 1] }"""
    text = f"{weights} {MIXTURE.replace('16)', 'tau[z[i]])')}"
    (mixture,) = find_stick_breaking_mixtures(build_joint(text, y=MIXTURE_DATA))
    assert (len(mixture.sticks), mixture.parameters.shape) == (4, (4, 2))


@pytest.mark.parametrize("case", [draw_exact_symmetry, draw_shifted_prior, draw_stick_breaking])
def test_restored_chain_continues_identically(case):
    assert_restored_chain_continues(case.build_model())
