"""Gaussian processes under data that are not normal, against importance sampling from the prior."""

import numpy as np
import pytest
from scipy import special

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.mcmc import pseudo_data
from jagslite.planner.analysis.pseudo_observations import build_pseudo_observations
from jagslite.planner.config.dense_fields import DenseFieldConfig
from jagslite.planner.rules import dense_fields
from jagslite.results.diagnostics import compute_mean_ess
from jagslite.runtime.chain import Chain
from tests.planner.test_dense_fields import (
    DATA,
    DESIGN,
    FIELD,
    INTEGRATED,
    KERNEL,
    MEAN,
    OUTCOMES,
    PRIORS,
    REGRESSION,
    WHITENED,
    Y,
    build_model,
    detections,
    draw_from_prior,
)
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
    inject_density_error,
    patch_return_value,
)

_PLAN = {"w": WHITENED, "b": WHITENED, "s": "slice and Metropolis"}
_WIDE_PRIORS = PRIORS.replace("dunif(0, 2)", "dunif(0, 6)")
_BINARY = "for (i in 1:length(y)) { y[i] ~ dbern(ilogit(mu[i] + w[i])) }"


def compute_binary_log_likelihood(eta, count):
    return special.log_expit((2 * OUTCOMES[:count] - 1) * eta[:, :count]).sum(axis=1)


@define_case(KERNEL + FIELD + MEAN + _WIDE_PRIORS + _BINARY, _PLAN, 2000, **DATA, y=OUTCOMES[:9])
def uncertain_variance(rng):
    draws = draw_from_prior(rng)
    draws |= {"s": 3 * draws["s"], "w": 3 * draws["w"]}
    return compute_binary_log_likelihood(draws["b"] @ DESIGN.T + draws["w"], 9), draws


@define_case(
    KERNEL.replace("s^2 * exp(-phi", "exp(-phi")
    + FIELD
    + MEAN
    + PRIORS.replace("phi ~ dunif(1, 9)", "")
    + "g ~ dcat(rep(1, 200)) phi <- 1 + 8 * (g - 0.5) / 200 "
    + "for (i in 1:12) { y[i] ~ dbern(ilogit(mu[i] + s * (w[i] + x[i] * w[i + 12]))) }",
    _PLAN,
    2000,
    **DATA,
    y=OUTCOMES[:12],
)
def scaled_sums_with_discrete_range(rng):
    draws = draw_from_prior(rng)
    fields, w = draws["w"], draws["w"] / draws["s"][:, None]
    eta = draws["b"] @ DESIGN[:12].T + fields[:, :12] + DATA["x"][:12] * fields[:, 12:24]
    return compute_binary_log_likelihood(eta, 12), draws | {"w": w}


@pytest.mark.parametrize("case", [uncertain_variance, scaled_sums_with_discrete_range])
def test_posterior_matches_reference(case):
    assert_posterior_matches(case)


def test_poor_pseudo_data_keep_the_posterior(monkeypatch):
    def distort_knot(knot):
        return knot._replace(linear_coefficients=0.5 * knot.linear_coefficients + 0.05)

    patch_return_value(monkeypatch, pseudo_data._KnotFitter, "fit_neighbor", distort_knot)
    assert_posterior_matches(uncertain_variance)


def test_wrong_density_is_detected(monkeypatch):
    inject_density_error(monkeypatch, dense_fields, "build_differentiable_density", 0)
    assert_posterior_differs(uncertain_variance)


def test_nuts_starts_from_the_updated_noise():
    compiled = detections.build_model()._compiled
    chain, dag = Chain.from_initial_values(compiled, 3, {}), compiled.planner_state.dag
    chain.run_iterations(20)
    _, nuts, field, _ = compiled.planner_state.kernels
    noise_indices = field.density.state_indices
    is_noise = np.isin(dag.get_state_indices(nuts.transform.source_variables), noise_indices)
    coordinates = chain.context.state[nuts.density.state_indices[is_noise]]
    np.testing.assert_array_equal(coordinates, chain.context.state[noise_indices])


@pytest.mark.parametrize("case", [uncertain_variance, detections])
def test_restored_chain_continues(case):
    assert_restored_chain_continues(case.build_model(), warmup_steps=(0, 7, 60, 150))


def test_normal_data_are_integrated_out_instead():
    assert build_model(REGRESSION, y=Y).plan["w"] == INTEGRATED


def test_variance_of_a_binary_field_mixes_well():
    rng, size = np.random.default_rng(1), 80
    sites = rng.random((size, 2))
    distances = np.linalg.norm(sites[:, None] - sites, axis=2)
    w = 2 * np.linalg.cholesky(np.exp(-6 * distances)) @ rng.normal(size=size)
    data = {"N": size, "D": distances, "x": rng.normal(size=size), "zero": np.zeros(size)}
    data["y"] = 1 * (rng.logistic(w) > 0)
    text = f"model {{ {KERNEL + FIELD + MEAN + _WIDE_PRIORS + _BINARY} }}"
    fit = jagslite.sample(text, data, monitor=["s"], chains=2, seed=1, cores=1)
    assert compute_mean_ess(fit["s"][None])[0] > 0.2 * fit["s"].size


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("max_count", "knot_count"), [(3, 7), (2, 1)])
def test_pseudo_data_interpolate_the_knots(seed, max_count, knot_count):
    dag, rng = ExpressionGraph(), np.random.default_rng(seed)
    sites, variance = Expr(dag, dag.add_variables(3)), Expr(dag, dag.add_variables(1))
    loadings, config = (
        rng.normal(size=3),
        DenseFieldConfig(max_interpolated_predictor_count=max_count),
    )
    observations = build_pseudo_observations(
        sites * loadings + 1.0, sites.refs, [variance * np.eye(3)], config
    )
    h, g, references, _ = map(dag.get_state_indices, observations.variables)
    assert len(h) == knot_count
    values = np.zeros(len(dag.variables))
    values[h], values[g] = rng.gamma(2, size=h.shape), rng.normal(size=g.shape)
    values[:4], values[references] = [0, 0, 0, rng.lognormal(0, 4)], 0.3
    outputs = concatenate([observations.precisions, 1.0 - observations.residuals])
    precisions, targets = evaluate(outputs, Expr(dag, dag.variables), values).reshape(2, 3)
    knots = 0.3 + pseudo_data.KNOT_SPACING * (np.arange(knot_count) - knot_count // 2)
    for i, position in enumerate(0.5 * np.log(loadings**2 * values[3])):
        expected = [np.interp(position, knots, values[table[:, i]]) for table in (h, g)]
        np.testing.assert_allclose([precisions[i], precisions[i] * targets[i]], expected, 1e-7)
