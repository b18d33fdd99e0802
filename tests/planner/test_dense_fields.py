"""Gaussian processes, against closed forms, quadrature and importance sampling."""

import re

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.codegen.program import Program, Registers, evaluate, evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.jit.random_streams import ChainContext
from jagslite.planner.analysis.covariance_structure import (
    find_spectral_factor,
    is_semidefinite_kernel,
)
from jagslite.planner.analysis.dense_fields import TermPartition
from jagslite.planner.analysis.dense_posterior import DensePosterior
from jagslite.results.diagnostics import compute_mean_ess
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
)

INTEGRATED, WHITENED = "Gaussian block, integrated out", "Gaussian block, whitened"
N = 25
_RNG = np.random.default_rng(3)
_SITES = _RNG.random((N, 2))
D = np.linalg.norm(_SITES[:, None] - _SITES, axis=2)
X = _RNG.normal(size=N)
_ETA = 0.5 * X + np.linalg.cholesky(np.exp(-3 * D)) @ _RNG.normal(size=N)
Y, COUNTS = _RNG.normal(_ETA, 0.5), _RNG.poisson(0.3 * np.exp(_ETA))
OUTCOMES = 1 * (_RNG.random(N) < special.expit(_ETA))
REPLICATES, SITE = _RNG.normal(size=90), _RNG.integers(0, N - 3, 90)
DESIGN, IDENTITY = np.c_[np.ones(N), X], np.eye(N)
DATA = {"N": N, "D": D, "x": X, "zero": np.zeros(N)}

KERNEL = "for (i in 1:N) { for (j in 1:N) { K[i, j] <- s^2 * exp(-phi * D[i, j]) } } "
FIELD = "w[1:N] ~ dmnorm(zero, inverse(K)) "
PRIORS = "for (k in 1:2) { b[k] ~ dnorm(0.5, 1) } s ~ dunif(0, 2) phi ~ dunif(1, 9) "
NOISE = "noise ~ dunif(0, 2) "
MEAN = "for (i in 1:N) { mu[i] <- b[1] + b[2] * x[i] } "
NORMAL_DATA = "for (i in 1:N) { y[i] ~ dnorm(mu[i] + w[i], 1 / noise^2) } "
REGRESSION = KERNEL + FIELD + MEAN + NORMAL_DATA + PRIORS + NOISE


def build_model(text, **data):
    used = {name: x for name, x in (DATA | data).items() if re.search(rf"\b{name}\b", text)}
    return jagslite.Model(f"model {{ {text} }}", used, chains=1, seed=1)


def get_variables(model, names):
    return np.concatenate([model._compiled.graph.arrays[name].refs.ravel() for name in names])


def compute_log_evidence(y, covariance, design=DESIGN):
    """Return log p(y, s, phi, noise) for the priors above, given the covariance apart from b."""
    kept = ~np.isnan(y)
    covariance = (covariance + design @ design.T)[np.ix_(kept, kept)]
    normal = stats.multivariate_normal(0.5 * design.sum(axis=1)[kept], covariance)
    return normal.logpdf(y[kept]) - np.log(2 * 8 * 2)


def add_nugget(kernel):
    return kernel.replace("D[i, j]) }", "D[i, j]) + noise^2 * equals(i, j) }")


_MISSING = np.where(np.arange(N) % 4 == 1, np.nan, Y)
_SPELLINGS = {
    "latent": (REGRESSION, Y, lambda k, v: k + v * IDENTITY),
    "prediction sites": (REGRESSION, _MISSING, lambda k, v: k + v * IDENTITY),
    "scaled precision": (
        KERNEL.replace("s^2 * ", "") + MEAN + PRIORS + NOISE + "w ~ dmnorm(mu, inverse(K) / s^2) "
        "for (i in 1:N) { y[i] ~ dnorm(w[i], pow(noise, -2)) }",
        Y,
        lambda k, v: k + v * IDENTITY,
    ),
    "scaled field": (
        REGRESSION.replace("s^2 * ", "").replace("+ w[i]", "+ s * w[i]"),
        Y,
        lambda k, v: k + v * IDENTITY,
    ),
    "nugget": (
        add_nugget(KERNEL) + MEAN + PRIORS + NOISE + "y ~ dmnorm.vcov(mu, K)",
        Y,
        lambda k, v: k + v * IDENTITY,
    ),
    "nugget and prediction sites": (
        add_nugget(KERNEL) + MEAN + PRIORS + NOISE + "y ~ dmnorm(mu, inverse(K))",
        _MISSING,
        lambda k, v: k + v * IDENTITY,
    ),
    "varying coefficient": (
        REGRESSION.replace("+ w[i]", "+ w[i] + x[i] * u[i]") + "u ~ dmnorm.vcov(zero, K)",
        Y,
        lambda k, v: k * (1 + np.outer(X, X)) + v * IDENTITY,
    ),
    "nested fields": (
        REGRESSION.replace("+ w[i]", "+ u[i]") + "u ~ dmnorm.vcov(w, K)",
        Y,
        lambda k, v: 2 * k + v * IDENTITY,
    ),
}


@pytest.mark.parametrize("size", [24, 33, 150])
@pytest.mark.parametrize("matrix", ["inverse(K)", "inverse(K) / (2 * s)", "s * R"])
def test_density_as_written_and_its_gradient(size, matrix):
    distances = np.abs(np.subtract.outer(*[np.sqrt(np.arange(size))] * 2))
    y, constant = np.sin(np.arange(size)), np.exp(-distances)
    text = KERNEL + PRIORS + f"y ~ dmnorm(zero, {matrix})"
    model = build_model(text, N=size, D=distances, y=y, zero=np.zeros(size), R=constant)
    density = model._compiled.planner_state.log_density.observed[0]
    variables, point = Expr(density.dag, get_variables(model, ["s", "phi"])), np.array([0.8, 4.0])

    def compute_expected(s, phi):
        kernel = s**2 * np.exp(-phi * distances)
        covariances = {"inverse(K)": kernel, "s * R": np.linalg.inv(s * constant)}
        return stats.multivariate_normal(cov=covariances.get(matrix, 2 * s * kernel)).logpdf(y)

    assert evaluate(density, variables, point)[0] == pytest.approx(compute_expected(*point))
    steps = 1e-5 * np.eye(2)
    gradient = [(compute_expected(*point + e) - compute_expected(*point - e)) / 2e-5 for e in steps]
    np.testing.assert_allclose(evaluate_gradient(density, variables, point), gradient, rtol=1e-5)


@pytest.mark.parametrize("name", _SPELLINGS)
def test_marginal_density_is_the_normal_density_of_the_data(name):
    text, y, compute_covariance = _SPELLINGS[name]
    model = build_model(text, y=y)
    state, variables = model._compiled.planner_state, get_variables(model, ["s", "phi", "noise"])
    assert sorted(state.chain_variables) == sorted(variables)
    total = state.terms.build_sum() + float(state.terms.offset)
    for s, phi, noise in np.random.default_rng(0).uniform([0.1, 1, 0.01], [2, 9, 2], (3, 3)):
        expected = compute_log_evidence(y, compute_covariance(s**2 * np.exp(-phi * D), noise**2))
        actual = evaluate(total, Expr(state.dag, variables), [s, phi, noise])[0]
        assert actual == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_replicates_of_random_designs_have_the_normal_density(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(10, 90))
    site, group = SITE[:count], rng.integers(0, 2, count) * (seed % 2)
    x, weight = rng.normal(size=count) * (seed > 0), rng.uniform(0.5, 2, count)
    text = (
        KERNEL + PRIORS + NOISE + "for (g in 1:2) { w[g, 1:N] ~ dmnorm.vcov(zero, K) } "
        "for (i in 1:length(y)) { "
        "y[i] ~ dnorm(b[1] + b[2] * x[i] + w[group[i], site[i]], weight[i] / noise^2) }"
    )
    y = REPLICATES[:count]
    model = build_model(text, y=y, x=x, site=site + 1, group=group + 1, weight=weight)
    assert model.plan["w"].startswith(INTEGRATED)
    state, variables = model._compiled.planner_state, get_variables(model, ["s", "phi", "noise"])
    covariance = 0.64 * np.exp(-4 * D)[np.ix_(site, site)] * (group[:, None] == group)
    expected = compute_log_evidence(
        y, covariance + np.diag(0.09 / weight), np.c_[np.ones(count), x]
    )
    actual = evaluate(state.terms.build_sum(), Expr(state.dag, variables), [0.8, 4, 0.3])[0]
    assert actual + state.terms.offset == pytest.approx(expected, abs=1e-7)


def test_collinear_covariates_keep_their_digits():
    text = REGRESSION.replace("dnorm(0.5, 1)", "dflat()")
    values = []
    for shift in (0.0, 1e9):
        model = build_model(text, y=Y, x=np.round(100 * X) + shift)
        state = model._compiled.planner_state
        variables = Expr(state.dag, get_variables(model, ["s", "phi", "noise"]))
        values.append(evaluate(state.terms.build_sum(), variables, [0.8, 4, 0.3])[0])
    assert values[1] == pytest.approx(values[0], abs=1e-5)


def test_marginal_density_has_a_gradient_if_many_nodes_are_left():
    text = REGRESSION.replace("+ w[i]", "+ w[i] + a[1] * exp(a[2] * x[i]) + a[3] * x[i]^2")
    model = build_model(text + "for (k in 1:3) { a[k] ~ dunif(-1, 1) }", y=Y)
    assert (model.plan["w"], model.plan["b"], model.plan["phi"]) == (INTEGRATED, INTEGRATED, "NUTS")
    state = model._compiled.planner_state
    variables = Expr(state.dag, get_variables(model, ["s", "phi", "noise", "a"]))
    point = np.array([0.8, 4, 0.3, 0.2, -0.4, 0.1])

    def compute_expected(p):
        y = Y - p[3] * np.exp(p[4] * X) - p[5] * X**2
        return compute_log_evidence(y, p[0] ** 2 * np.exp(-p[1] * D) + p[2] ** 2 * IDENTITY)

    expected = [
        (compute_expected(point + e) - compute_expected(point - e)) / 2e-6 for e in 1e-6 * np.eye(6)
    ]
    actual = evaluate_gradient(state.terms.build_sum(), variables, point)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("entry", "rho", "is_valid"),
    [("rho", 0.5, True), ("rho", -0.05, False), ("rho * (i < j)", 0.01, False)],
)
def test_covariance_must_be_symmetric_and_definite_without_the_noise(entry, rho, is_valid):
    kernel = f"for (i in 1:N) {{ for (j in 1:N) {{ K[i, j] <- ifelse(i == j, 1, {entry}) }} }} "
    likelihood = "for (i in 1:N) { y[i] ~ dnorm(w[i], 0.1) } rho ~ dunif(-1, 1)"
    model = build_model(kernel + FIELD + likelihood, y=Y)
    assert model.plan["w"] == INTEGRATED
    state = model._compiled.planner_state
    value = evaluate(state.terms.build_sum(), Expr(state.dag, get_variables(model, ["rho"])), rho)
    assert np.isfinite(value[0]) == is_valid


def build_kernel_matrix(entry, distances=D):
    text = (
        f"for (i in 1:N) {{ for (j in 1:N) {{ K[i, j] <- {entry} }} }} "
        "s ~ dunif(0, 2) phi ~ dgamma(2, 1) k ~ dunif(0, 2) big ~ dunif(0, 3) free ~ dnorm(0, 1)"
    )
    graph = build_model(text, D=distances)._compiled.graph
    return Expr(graph.dag, graph.arrays["K"].refs)


@pytest.mark.parametrize(
    ("entry", "is_known"),
    [
        ("s^2 * exp(-phi * D[i, j])", True),
        ("exp(-D[i, j] / phi) / s + k * equals(i, j)", True),
        ("2 * s * exp(-0.5 * pow(D[i, j] / phi, 2)) + 1e-6 * equals(i, j)", True),
        ("s * exp(-phi * D[i, j]^2)", True),
        ("s * exp(-pow(phi * D[i, j], k))", True),
        ("s * (1 + sqrt(3) * D[i, j] / phi) * exp(-sqrt(3) * D[i, j] / phi)", True),
        ("s * exp(-phi * pow(D[i, j], k))", True),
        ("s * exp(-phi * pow(D[i, j], big))", False),
        ("s * exp(-pow(phi * D[i, j], big))", False),
        ("s * exp(-phi * D[i, j]^3)", False),
        ("s * exp(phi * D[i, j])", False),
        ("free * exp(-phi * D[i, j])", False),
        ("s * exp(-free * D[i, j])", False),
        ("s * exp(-phi * D[i, j]) - 0.1 * k * equals(i, j)", False),
        ("s * (1 + 2 * phi * D[i, j]) * exp(-phi * D[i, j])", False),
        ("s * (1 + phi * D[i, j]^2) * exp(-phi * D[i, j]^2)", False),
        ("s * exp(-phi * (D[i, j] + k))", False),
    ],
)
def test_only_valid_kernels_are_known_to_be_semidefinite(entry, is_known):
    assert is_semidefinite_kernel(build_kernel_matrix(entry)) == is_known


def test_kernels_of_other_distances_are_not_known_to_be_semidefinite():
    distances = np.abs(_SITES[:, None] - _SITES).sum(axis=2)
    assert is_semidefinite_kernel(build_kernel_matrix("exp(-phi * D[i, j])", distances))
    assert not is_semidefinite_kernel(build_kernel_matrix("exp(-(phi * D[i, j])^2)", distances))


_TREE = np.exp(-3 * D) * np.outer(1 + 0.1 * X, 1 + 0.1 * X)
PHYLOGENETIC = REGRESSION.replace("s^2 * exp(-phi * D[i, j])", "s * (phi * R[i, j] + equals(i, j))")


@pytest.mark.parametrize(
    ("precision", "nugget"), [("inverse(K)", 0.8), ("inverse(R) / (s * phi)", 0.0)]
)
def test_multiple_of_a_constant_matrix_needs_no_factorization(precision, nugget):
    model = build_model(PHYLOGENETIC.replace("inverse(K)", precision), y=Y, R=_TREE)
    state, variables = model._compiled.planner_state, get_variables(model, ["s", "phi", "noise"])
    assert (
        state.dag.width[: len(state.dag)][state.dag.mark_ancestors(state.terms.refs)[:-1]].max() < N
    )
    expected = compute_log_evidence(Y, 3.2 * _TREE + (nugget + 0.09) * IDENTITY)
    actual = evaluate(state.terms.build_sum(), Expr(state.dag, variables), [0.8, 4, 0.3])[0]
    assert actual + state.terms.offset == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("transposed", [False, True])
def test_spectral_factor_is_a_square_root(transposed):
    matrix = build_kernel_matrix("s * exp(-D[i, j]) + k * equals(i, j)")
    factor = find_spectral_factor(matrix, matrix.rearrange(np.diagonal))
    variables = Expr(matrix.dag, matrix.dag.variables)
    root = evaluate(factor.multiply(matrix.wrap_operand(IDENTITY), transposed), variables, 0.7)
    product = root @ root.T if transposed else root.T @ root
    np.testing.assert_allclose(product, 0.7 * (np.exp(-D) + IDENTITY), atol=1e-12)


def test_noise_scale_agrees_with_quadrature():
    """A field that is not integrated out traps the chain away from small noise scales."""
    n, rng = 60, np.random.default_rng(1)
    sites, x = rng.random((n, 2)), rng.normal(size=n)
    distances = np.linalg.norm(sites[:, None] - sites, axis=2)
    y = rng.normal(0.5 * x + np.linalg.cholesky(np.exp(-6 * distances)) @ rng.normal(size=n), 0.4)
    design, midpoints = np.c_[np.ones(n), x], (np.arange(40) + 0.5) / 40
    log_weights = []
    for phi in 1 + 8 * midpoints[::2] + 0.1:
        for s in 2 * midpoints:
            eigenvalues, vectors = np.linalg.eigh(
                s**2 * np.exp(-phi * distances) + design @ design.T
            )
            variances = eigenvalues + (2 * midpoints[:, None]) ** 2
            squares = (vectors.T @ (y - 0.5 * design.sum(axis=1))) ** 2
            log_weights.append(-0.5 * (np.log(variances) + squares / variances).sum(axis=1))
    expected = special.softmax(log_weights).sum(axis=0) @ (2 * midpoints)
    data = {"N": n, "D": distances, "x": x, "y": y, "zero": np.zeros(n)}
    fit = jagslite.sample(
        f"model {{ {REGRESSION} }}", data, monitor=["noise"], chains=2, draws=3000, seed=1, cores=1
    )
    size = compute_mean_ess(fit["noise"][None])[0]
    assert size > 1500
    assert abs(fit["noise"].mean() - expected) < 4 * fit["noise"].std() / np.sqrt(size)


def draw_from_prior(rng, count=1500):
    """Return s, phi, b and w, with phi on the midpoints of 200 intervals."""
    phi = 1 + 8 * (np.arange(200) + 0.5) / 200
    roots = np.linalg.cholesky(np.exp(-phi[:, None, None] * D))
    w = (rng.normal(size=(200, count, N)) @ roots.swapaxes(1, 2)).reshape(-1, N)
    s, b = rng.uniform(0, 2, len(w)), rng.normal(0.5, 1, (len(w), 2))
    return {"s": s, "phi": np.repeat(phi, count), "b": b, "w": s[:, None] * w}


_FEW = np.where(np.arange(N) % 5 == 0, Y, np.nan)
_PLAN = {"w": INTEGRATED, "b": INTEGRATED}


@define_case(REGRESSION.replace(NOISE, "noise ~ dunif(0.7, 2)"), _PLAN, 2000, **DATA, y=_FEW)
def kriging(rng):
    draws = draw_from_prior(rng)
    noise, kept = rng.uniform(0.7, 2, len(draws["s"])), ~np.isnan(_FEW)
    mean = (draws["b"] @ DESIGN.T + draws["w"])[:, kept]
    return stats.norm.logpdf(Y[kept], mean, noise[:, None]).sum(axis=1), draws | {"noise": noise}


_PLAN = {"w": WHITENED, "b": WHITENED}
_GLM = KERNEL + FIELD + MEAN + PRIORS
POISSON = _GLM + "for (i in 1:N) { y[i] ~ dpois(0.3 * exp(mu[i] + w[i])) }"


def compute_count_log_likelihood(draws):
    rate = 0.3 * np.exp(draws["b"] @ DESIGN.T + draws["w"])
    return (COUNTS * np.log(rate) - rate - special.gammaln(COUNTS + 1)).sum(axis=1)


@define_case(POISSON, _PLAN, 3000, **DATA, y=COUNTS)
def counts(rng):
    draws = draw_from_prior(rng)
    return compute_count_log_likelihood(draws), draws


@define_case(
    _GLM + "for (i in 1:20) { y[i] ~ dbern(q * ilogit(mu[i] + w[i])) } q ~ dunif(0.7, 1)",
    _PLAN,
    3000,
    **DATA,
    y=OUTCOMES[:20],
)
def detections(rng):
    draws = draw_from_prior(rng)
    q = rng.uniform(0.7, 1, len(draws["s"]))
    p = q[:, None] * special.expit(draws["b"] @ DESIGN.T + draws["w"])[:, :20]
    return np.log(np.where(OUTCOMES[:20], p, 1 - p)).sum(axis=1), draws | {"q": q}


@pytest.mark.parametrize("case", [kriging, counts, detections])
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


def test_draws_with_too_little_noise_are_detected(monkeypatch):
    build_draw = DensePosterior.build_draw
    monkeypatch.setattr(
        DensePosterior,
        "build_draw",
        lambda self, create_noise: build_draw(self, lambda count: 0.8 * create_noise(count)),
    )
    assert_posterior_differs(kriging)


def test_missing_correction_terms_are_detected(monkeypatch):
    monkeypatch.setattr(TermPartition, "build_other_terms", lambda self: self.nonlinear)
    assert_posterior_differs(counts)


def test_whitened_density_integrates_to_the_evidence():
    model, rng = build_model(POISSON, y=COUNTS), np.random.default_rng(0)
    state = model._compiled.planner_state
    context = ChainContext(np.zeros(len(state.dag.variables)), 0)
    parameters = get_variables(model, ["s", "phi"])
    indices = state.kernels[0].state_indices
    context.state[state.dag.get_state_indices(parameters)] = 0.7, 4.0
    context.state[indices.precisions] = np.linspace(0.1, 0.3, len(indices.precisions))[:, None]
    context.state[indices.linear_coefficients] = 0.06
    pseudo_indices = np.concatenate([np.ravel(array) for array in indices])
    fixed = np.concatenate([parameters, state.dag.variables[pseudo_indices]])
    z = np.setdiff1d(state.chain_variables, fixed)
    registers = Registers(Program(state.terms.build_sum(), z), context)
    registers.run(registers.prologue)
    log_weights = []
    for registers.inputs[:] in rng.normal(size=(20_000, len(z))):
        log_weights.append(
            registers.run(registers.body)[0] + 0.5 * registers.inputs @ registers.inputs
        )
    constant = state.terms.offset + 0.5 * len(z) * np.log(2 * np.pi) + np.log(2 * 8)
    actual = special.logsumexp(log_weights) - np.log(len(log_weights)) + constant
    w = 0.7 * rng.normal(size=(200_000, N)) @ np.linalg.cholesky(np.exp(-4 * D)).T
    draws = {"w": w, "b": rng.normal(0.5, 1, (len(w), 2))}
    expected = special.logsumexp(compute_count_log_likelihood(draws)) - np.log(len(w))
    assert actual == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("text", [REGRESSION, POISSON])
@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_chains_do_not_depend_on_monitors_or_cores(text):
    options = {"data": DATA | {"y": COUNTS}, "chains": 2, "seed": 1, "warmup": 150, "draws": 50}
    first = jagslite.sample(f"model {{ {text} }}", monitor=["s", "w", "b"], cores=1, **options)
    second = jagslite.sample(f"model {{ {text} }}", monitor=["b"], cores=2, **options)
    np.testing.assert_array_equal(first["b"], second["b"])


@pytest.mark.parametrize(
    ("predictor", "scale"),
    [("mu[i] / noise + w[i] / noise", 1e-30), ("mu[i] + w[i] + w[1 + i %% N] * x[i]", 1e25)],
)
def test_extreme_scales_are_not_false_modes(predictor, scale):
    text = _GLM + f"for (i in 1:N) {{ y[i] ~ dbern(ilogit({predictor})) }} noise ~ dlnorm(0, 1) "
    text = text.replace("s^2", "s^2" if scale < 1 else "s^2 * noise^2")
    model = build_model(text, y=OUTCOMES)
    assert model.plan["w"] == WHITENED
    state, rng = model._compiled.planner_state, np.random.default_rng(0)
    variables = Expr(state.dag, state.dag.variables)
    for _ in range(5):
        values = rng.uniform(1, 2, len(variables.refs))
        values[state.dag.get_state_indices(get_variables(model, ["noise"]))] = scale
        log_density = evaluate(state.terms.build_sum(), variables, values)[0]
        assert not log_density > 0


@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_censored_normal_data_converge():
    is_censored = np.quantile(Y, 0.9) < Y
    text = REGRESSION + "for (i in 1:N) { above[i] ~ dinterval(y[i], limit) }"
    data = {"y": np.where(is_censored, np.nan, Y), "above": 1 * is_censored}
    data |= DATA | {"limit": np.quantile(Y, 0.9)}
    fit = jagslite.sample(f"model {{ {text} }}", data, monitor=["noise"], chains=2, seed=1, cores=1)
    assert compute_mean_ess(fit["noise"][None])[0] > 100


def test_large_counts_mix_well():
    y = np.random.default_rng(0).poisson(1e4 * np.exp(_ETA))
    text = f"model {{ {POISSON.replace('dnorm(0.5, 1)', 'dnorm(0, 0.001)')} }}"
    fit = jagslite.sample(text, DATA | {"y": y}, monitor=["s"], chains=2, seed=1, cores=1)
    assert compute_mean_ess(fit["s"][None])[0] > 0.3 * fit["s"].size


@pytest.mark.parametrize(
    ("likelihood", "reason"),
    [
        ("for (i in 1:N) { y[i] ~ dnorm(step(w[i]), 1) }", "not smooth"),
        (
            "for (r in 1:200) { t[r] ~ dnorm(w[1 + r %% N] + r * w[1 + (7 * r + 1) %% 11], 1) }",
            "much larger covariance",
        ),
        ("L <- K * exp(w[1]) y ~ dmnorm.vcov(zero, L)", "enters the covariance"),
    ],
)
def test_near_misses_are_rejected(likelihood, reason):
    model = build_model(KERNEL + FIELD + PRIORS + likelihood, y=Y, t=np.sin(np.arange(200)))
    (line,) = (s for s in model.plan.explain("w").splitlines() if s.startswith("Gaussian process"))
    assert "not used" in line and reason in line
