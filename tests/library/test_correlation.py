import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.transform import Transform
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.library.correlation import MIN_PIVOT
from jagslite.library.matrices import inverse
from tests.library.harness import GraphHarness, call_function

MATRIX = np.array([[1.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.0]])
FACTOR = np.linalg.cholesky(MATRIX).T
Y = np.random.default_rng(1).multivariate_normal(np.zeros(3), MATRIX, 5)
PRIORS = {
    "dlkj": "R[1:3, 1:3] ~ dlkj(1.5, 3)",
    "dlkj_corr_cholesky": "U[1:3, 1:3] ~ dlkj_corr_cholesky(1.5, 3)  R <- t(U) %*% U",
}
LIKELIHOOD = "for (i in 1:5) { y[i, ] ~ dmnorm.vcov(c(0, 0, 0), R) }"


def draw_reference(eta, order, count):
    """The correlation matrix of a Wishart matrix is LKJ."""
    matrices = stats.wishart(2 * eta + order - 1, np.eye(order)).rvs(count, random_state=1)
    scales = np.sqrt(np.einsum("nii->ni", matrices))
    return matrices / scales[:, None] / scales[:, :, None]


@pytest.mark.parametrize("eta", [0.7, 1.0, 2.5])
def test_density_matches_marginal_and_conditional_betas(eta):
    (_, a, b), c = MATRIX[0], MATRIX[1, 2]
    scale = np.sqrt((1 - a * a) * (1 - b * b))
    expected = stats.beta(eta + 0.5, eta + 0.5, -1, 2).logpdf([a, b]).sum()
    expected += stats.beta(eta, eta, a * b - scale, 2 * scale).logpdf(c)
    assert call_function("logdensity.lkj", MATRIX, eta, 3) == pytest.approx(expected)
    actual = call_function("logdensity.lkj_corr_cholesky", FACTOR, eta, 3)
    assert actual == pytest.approx(expected + np.log(FACTOR[1, 1]))


@pytest.mark.parametrize(("name", "x"), [("dlkj", MATRIX), ("dlkj_corr_cholesky", FACTOR)])
def test_gradient_matches_finite_differences(name, x):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, [harness.make_variable(1.7), 3])
    value = harness.make_symmetric_variable(x) if name == "dlkj" else harness.make_variable(x)
    harness.assert_gradient_matches(distribution.spec.log_density(value, *distribution.arguments))


@pytest.mark.parametrize("name", PRIORS)
def test_draws_match_normalized_wishart(name):
    harness = GraphHarness()
    draws = harness.evaluate(harness.make_distribution(name, [1.5, 4]).draw(2000))
    draws = draws if name == "dlkj" else draws.swapaxes(1, 2) @ draws
    expected = draw_reference(1.5, 4, 2000)
    for statistic in (np.linalg.det, lambda r: r[:, 0, 1], lambda r: r[:, 3, 2]):
        assert stats.ks_2samp(statistic(draws), statistic(expected)).pvalue > 1e-4


@pytest.mark.parametrize("name", PRIORS)
def test_posterior_matches_importance_sampling(name):
    model = f"model {{ {PRIORS[name]}  {LIKELIHOOD} }}"
    fit = jagslite.sample(model, {"y": Y}, monitor="R", draws=3000, seed=1, cores=1)
    prior = draw_reference(1.5, 3, 100000)
    squares = np.einsum("nij,ij->n", np.linalg.inv(prior), Y.T @ Y)
    weights = np.exp(-0.5 * squares) * np.linalg.det(prior) ** -2.5
    summary = fit.summary()
    for i, j in ((0, 1), (0, 2), (1, 2)):
        row, mean = summary.loc[f"R[{i + 1},{j + 1}]"], np.average(prior[:, i, j], weights=weights)
        assert row["mean"] == pytest.approx(mean, abs=4 * row["mcse"] + 0.005)
        variance = np.average((prior[:, i, j] - mean) ** 2, weights=weights)
        assert row["sd"] == pytest.approx(np.sqrt(variance), rel=0.05)


@pytest.mark.parametrize(
    ("name", "inits"), [("dlkj", {"R": MATRIX}), ("dlkj_corr_cholesky", {"U": FACTOR})]
)
def test_initial_value_is_used(name, inits):
    model = jagslite.Model(f"model {{ {PRIORS[name]}  {LIKELIHOOD} }}", {"y": Y}, inits, chains=1)
    np.testing.assert_allclose(model.values("R")["R"][0], MATRIX)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("R ~ dlkj(1, 3)", {"R": 2 * MATRIX}, "diagonal of 1"),
        ("R ~ dlkj_corr_cholesky(1, 3)", {"R": FACTOR.T}, "upper triangular"),
        ("R[1:3, 1:3] ~ dlkj(1, 2.5)", {}, "constant integer"),
        ("R[1:3, 1:3] ~ dlkj(1, 2)", {}, "2"),
    ],
)
def test_invalid_model_is_reported(model, data, message):
    with pytest.raises(jagslite.Error, match=message):
        jagslite.Model(f"model {{ {model} }}", data)


def test_transform_regularizes_numerically_singular_matrix_that_is_inverted():
    model = jagslite.Model("model { R ~ dlkj(1, 2)  y ~ dnorm(R[1, 2], 1) }", {"y": 0}, chains=1)
    joint = Joint(model.graph)
    dag, variables = model.graph.dag, joint.latent[0].x.refs[:, 0, 1]
    terms = Terms.from_expressions(dag, [inverse(joint.latent[0].x)[:, 0, 0] * 0.5])
    transform = Transform(LatentNodes(dag, joint.latent), terms, variables)
    log_density, u = transform.terms.build_sum(), Expr(dag, transform.u)
    assert np.isfinite(evaluate(log_density, u, [12.0])).all()
    assert evaluate(log_density, u, [40.0]) == pytest.approx(0.5 / MIN_PIVOT, 1e-3)
