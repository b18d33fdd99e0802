import numpy as np
import pytest
from scipy import stats

from jagslite.library import ShapeError, find_distribution
from tests.library.cases import MATRIX, MULTIVARIATE
from tests.library.harness import GraphHarness, call_function, has_zero_density

parametrize_cases = pytest.mark.parametrize(
    ("name", "parameters", "x", "log_density", "mean", "covariance"),
    MULTIVARIATE,
    ids=[row[0] for row in MULTIVARIATE],
)
PATH = [[2, 1, 3, 2], [1, 1, 2, 2], [1, 2, 1, 0]]  # adj, weights and num; area 4 is an island


def is_mean_within_error(samples, expected):
    error = samples.std(axis=0) / np.sqrt(len(samples))
    return (abs(samples.mean(axis=0) - expected) <= 4.5 * error + 1e-12).all()


def make_symbolic(harness, value):
    if np.asarray(value).dtype == int:
        return harness.make_constant(value)
    return (
        harness.make_symmetric_variable(value)
        if np.ndim(value) == 2
        else harness.make_variable(value)
    )


@parametrize_cases
def test_density_matches_reference_and_support_point_is_valid(
    name, parameters, x, log_density, mean, covariance
):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, parameters)
    assert distribution.shape == np.shape(x)
    np.testing.assert_allclose(
        harness.evaluate(distribution.log_density(harness.make_batch([x, x]))), [log_density] * 2
    )
    assert call_function(f"logdensity.{name[1:]}", x, *parameters) == pytest.approx(log_density)
    assert np.isfinite(
        harness.evaluate(distribution.log_density(distribution.build_support_point()))
    )


@parametrize_cases
def test_draws_match_reference_moments(name, parameters, x, log_density, mean, covariance):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, parameters)
    draws = harness.evaluate(distribution.draw(6000))
    assert np.isfinite(
        harness.evaluate(distribution.log_density(harness.make_batch(draws[:100])))
    ).all()
    errors = (draws - mean).reshape(len(draws), -1)
    products = errors[:, :, None] * errors[:, None, :]
    assert is_mean_within_error(errors, 0) and is_mean_within_error(products, covariance)
    assert not is_mean_within_error(products, 1.2 * covariance)


@parametrize_cases
def test_gradient_matches_finite_differences(name, parameters, x, log_density, mean, covariance):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, [make_symbolic(harness, p) for p in parameters])
    # Perturb a random walk only in a direction that preserves its sum.
    value = (
        harness.make_constant(x) + harness.make_variable(0.0) * harness.make_constant([1, -1, 0])
        if name == "drw1"
        else make_symbolic(harness, x)
    )
    harness.assert_gradient_matches(distribution.log_density(value))


def test_scaled_wishart_matches_gamma_mixture():
    scalar = call_function("logdensity.scaled.wishart", 0.7, 2, 3)
    assert scalar == pytest.approx(call_function("logdensity.scaled.gamma", 0.7, 2, 3))
    harness, s, k = GraphHarness(), np.array([0.8, 1.5]), 3.0
    x = MATRIX[:2, :2]
    a = np.random.default_rng(0).gamma(0.5, s**2, (4000, 2))
    given_a = harness.make_distribution(
        "dwish", [harness.make_batch(2 * k * a[:, None] * np.eye(2)), k + 1]
    )
    mixed = np.exp(harness.evaluate(given_a.log_density(harness.make_constant(x))))
    assert is_mean_within_error(mixed, np.exp(call_function("logdensity.scaled.wishart", x, s, k)))
    draws = harness.evaluate(harness.make_distribution("dscaled.wishart", [s, k]).draw(3000))
    deviations = np.sqrt(np.linalg.inv(draws)[:, 1, 1])
    assert stats.kstest(2 * stats.t(k, scale=1.5).cdf(deviations) - 1, "uniform").pvalue > 1e-4
    distribution = harness.make_distribution(
        "dscaled.wishart", [harness.make_variable(s), harness.make_variable(k)]
    )
    harness.assert_gradient_matches(distribution.log_density(harness.make_symmetric_variable(x)))


def test_dirichlet_supports_tiny_shapes_and_structural_zeros():
    harness = GraphHarness()
    draws = harness.evaluate(harness.make_distribution("ddirch", [[0.001, 0, 0.001]]).draw(500))
    assert (draws[:, ::2] > 0).all() and (draws[:, 1] == 0).all()
    np.testing.assert_allclose(draws.sum(axis=1), 1)
    assert call_function("logdensity.dirch", [0.3, 0, 0.7], [2, 0, 3]) == pytest.approx(
        stats.beta(2, 3).logpdf(0.3)
    )
    assert call_function("logdensity.dirch", [0, 1], [1, 1]) == pytest.approx(0)
    assert np.isfinite(call_function("logdensity.dirch", [0.33, 0.33, 0.33], [1, 2, 3]))


def test_multinomial_supports_zero_weights():
    harness = GraphHarness()
    for p, n in (([0, 1, 0, 2, 0], 7), ([0, 0, 0], 0)):
        distribution = harness.make_distribution("dmulti", [p, n])
        for x in (distribution.build_support_point(), distribution.draw(20)):
            assert np.isfinite(harness.evaluate(distribution.log_density(x))).all()


@pytest.mark.parametrize(
    "matrix", [[[1, 2], [2, 1]], [[2, 1], [0.5, 2]], [[1, np.nan], [np.nan, 1]]]
)
def test_invalid_precision_matrix_violates_constraint(matrix):
    harness = GraphHarness()
    for given in (harness.make_constant(matrix), harness.make_variable(matrix)):
        distribution = harness.make_distribution("dmnorm", [[0, 0], given])
        assert has_zero_density(
            harness.evaluate(distribution.log_density(harness.make_constant([0, 1])))
        )
        assert np.isnan(harness.evaluate(distribution.draw(2))).all()
        [(phrase, term)] = distribution.build_parameter_constraints()
        assert "positive definite" in phrase and harness.evaluate(term) == [-np.inf]


def test_scalar_parameters_give_dimension_one():
    harness = GraphHarness()
    for name, parameters, reference in (
        ("dmnorm", [1, 4], stats.norm(1, 0.5)),
        ("dwish", [4, 3], stats.gamma(1.5, scale=0.5)),
    ):
        distribution = harness.make_distribution(name, parameters)
        assert (
            distribution.shape == ()
            and distribution.draw(5).shape == (5,)
            and distribution.build_support_point().shape == (1,)
        )
        assert harness.evaluate(
            distribution.log_density(harness.make_constant(0.3))
        ) == pytest.approx([reference.logpdf(0.3)])


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("dmnorm", [[0, 0], MATRIX], "mu is a vector of length 2 and Omega is a 3 x 3 matrix"),
        (
            "dnorm",
            [[0, 0], 1],
            "the mean mu of dnorm must be a scalar, but is a vector of length 2",
        ),
        ("dwish", [MATRIX[:2], 3], "must be a square matrix, but is a 2 x 3 matrix"),
        ("dcat", [MATRIX], "must be a vector"),
        ("dsum", [[1, 2], [1, 2, 3]], "dsum cannot add"),
    ],
)
def test_invalid_shape_raises_shape_error(name, parameters, message):
    with pytest.raises(ShapeError, match=message):
        _ = GraphHarness().make_distribution(name, parameters).shape


def test_car_normal_matches_pairwise_differences():
    harness = GraphHarness()
    distribution, x = (
        harness.make_distribution("car.normal", [*PATH, harness.make_variable(4.0)]),
        [0.3, -1.1, 0.8, 0],
    )
    expected = stats.norm(0, 0.5).logpdf([1.4, 1.9 * np.sqrt(2)]).sum()
    assert distribution.shape == (4,) and not find_distribution("car.normal").can_draw
    harness.assert_gradient_matches(distribution.log_density(harness.make_constant(x)))
    assert harness.evaluate(distribution.log_density(harness.make_variable(x))) == pytest.approx(
        [expected]
    )
    for offset in ([1, 0, 0, 0], [0, 0, 0, 1]):
        assert has_zero_density(
            harness.evaluate(distribution.log_density(harness.make_variable(np.add(x, offset))))
        )
    with pytest.raises(ShapeError, match="area 3 lists 1 as a neighbour"):
        _ = harness.make_distribution("car.normal", [[2, 1, 1, 1], [1] * 4, [1, 1, 1, 1], 1]).shape


@pytest.mark.parametrize(
    ("name", "y", "other_arguments", "inside", "outside"),
    [
        ("dinterval", 0, [[1, 3]], [-np.inf, 0, 1], [1.01, 5]),
        ("dinterval", 1, [[1, 3]], [1.01, 3], [1, 3.01]),
        ("dinterval", 1, [2], [2.01, np.inf], [2]),
        ("dinterval", 3, [[1, 3]], [], [0, 2, 4]),
        ("dinterval", 1, [[3, 1]], [], [0, 2, 4]),
        ("dround", 1.2, [1], [1.151, 1.249], [1.149, 1.251]),
        ("dround", 1.23, [1], [], [1.23]),
        ("dround", 300, [-2], [251, 349], [249, 351]),
        ("dsum", 5, [2], [3], [3.001]),
        ("sum", 5, [[1, 3]], [1], [2]),
    ],
)
def test_observable_function_constrains_its_argument(name, y, other_arguments, inside, outside):
    for t in inside + outside:
        harness = GraphHarness()
        for first in (t, harness.make_variable(t)):
            distribution = harness.make_distribution(name, [first, *other_arguments])
            actual = harness.evaluate(distribution.log_density(harness.make_constant(y)))
            assert actual == [0] if t in inside else has_zero_density(actual)
            if t in inside:
                assert harness.evaluate(distribution.draw(1)) == pytest.approx([y])


def test_dsum_constrains_each_element():
    harness = GraphHarness()
    distribution = harness.make_distribution("dsum", [[1, 2], harness.make_variable([3, 4])])
    assert distribution.shape == (2,)
    assert list(
        harness.evaluate(distribution.log_density(harness.make_batch([[4, 6], [6, 4]])))
    ) == [
        0,
        -np.inf,
    ]
