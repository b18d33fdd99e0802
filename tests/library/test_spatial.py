"""The spatial distributions, against dense formulas in NumPy and SciPy."""

import numpy as np
import pytest
from scipy import linalg, stats

from jagslite.library import Distribution, ShapeError, find_distribution
from jagslite.library.fields import list_flat_directions
from tests.library.harness import GraphHarness, call_function, has_zero_density

DRAW_COUNT = 4000
SITES = np.array([[0.0, 1.0, 0.3, 2.0], [0.0, 0.2, 1.1, 1.5]])
NEW_SITES = np.array([[0.5, 1.4], [0.5, 0.9]])
MEAN, VALUES = np.array([0.5, -0.2, 0.1, 1.0]), np.array([0.3, -1.1, 0.9, -0.1])


def encode_map(weights):
    """Return `adj`, `weights` and `num` for a dense matrix of weights."""
    rows, columns = np.nonzero(weights)
    return [columns + 1, weights[rows, columns], np.count_nonzero(weights, axis=1)]


def draw_weights(seed, size):
    """Return the symmetric weights of a random connected map."""
    rng = np.random.default_rng(seed)
    is_edge = np.triu((rng.random((size, size)) < 0.3) | np.eye(size, k=1, dtype=bool), 1)
    upper = is_edge * rng.uniform(0.5, 2, (size, size))
    return upper + upper.T


def build_second_order_weights(size):
    differences = np.diff(np.eye(size), 2, axis=0)
    precision = differences.T @ differences
    return np.diag(np.diag(precision)) - precision


def build_distribution(harness, name, arguments):
    spec, arguments = find_distribution(name), [harness.make_constant(x) for x in arguments]
    return Distribution(*spec.reduce(*arguments)) if spec.reduce else Distribution(spec, arguments)


def assert_density_matches(harness, distribution, x, expected):
    density = distribution.log_density(harness.make_variable(x))
    assert harness.evaluate(density) == pytest.approx([expected], rel=1e-7)
    arguments = distribution.arguments
    value = distribution.reshape_value(harness.make_variable(x))
    harness.assert_gradient_matches(distribution.spec.log_density(value, *arguments), 2e-5)


def assert_normal_matches(harness, distribution, x, mean, covariance):
    expected = stats.multivariate_normal(mean, covariance).logpdf(x)
    assert_density_matches(harness, distribution, x, expected)
    draws = harness.evaluate(distribution.draw(DRAW_COUNT)).reshape(DRAW_COUNT, -1)
    z = linalg.solve_triangular(np.linalg.cholesky(covariance), (draws - mean).T, lower=True)
    assert abs(z.mean(axis=1)).max() < 4.5 / np.sqrt(DRAW_COUNT)
    assert abs(z @ z.T / DRAW_COUNT - np.eye(len(z))).max() < 4.5 * np.sqrt(2 / DRAW_COUNT)


@pytest.mark.parametrize(("seed", "is_multibugs_order"), [(0, False), (1, True), (2, False)])
def test_car_proper_matches_dense_normal(seed, is_multibugs_order):
    weights, harness = draw_weights(seed, 4), GraphHarness()
    m = 1 / weights.sum(axis=1)
    adj, c, num = encode_map(weights * m[:, None])
    eigenvalues = np.linalg.eigvals(weights * m[:, None]).real
    low, high = (call_function(name, c, adj, num, m) for name in ("min.bound", "max.bound"))
    assert [low, high] == pytest.approx([1 / eigenvalues.min(), 1.0])
    mu = harness.make_variable(MEAN)
    vectors = [adj, c, num, mu, m] if is_multibugs_order else [mu, c, adj, num, m]
    scalars = [harness.make_variable(2.5), harness.make_variable(0.8)]
    covariance = np.linalg.inv(2.5 * (np.diag(1 / m) - 0.8 * weights))
    distribution = build_distribution(harness, "car.proper", vectors + scalars)
    assert_normal_matches(harness, distribution, VALUES, MEAN, covariance)
    for gamma in low - 0.01, high + 0.01:
        invalid = build_distribution(harness, "dcar_proper", [*vectors, 1, gamma])
        assert has_zero_density(
            harness.evaluate(invalid.log_density(harness.make_constant(VALUES)))
        )


def test_car_l1_on_a_path_has_double_exponential_steps():
    harness, weights = GraphHarness(), np.eye(4, k=1) + np.eye(4, k=-1)
    arguments = [*encode_map(weights), harness.make_variable(1.7)]
    expected = stats.laplace(0, 1 / 1.7).logpdf(np.diff(VALUES)).sum()
    assert_density_matches(
        harness, build_distribution(harness, "car.l1", arguments), VALUES, expected
    )


def test_mv_car_matches_kronecker_product():
    harness, weights = GraphHarness(), draw_weights(3, 4)
    omega, x = np.array([[2.0, -0.7], [-0.7, 1.0]]), np.array([VALUES, MEAN - MEAN.mean()])
    arguments = [*encode_map(weights), harness.make_symmetric_variable(omega)]
    distribution = build_distribution(harness, "mv.car", arguments)
    precision = np.kron(omega, np.diag(weights.sum(axis=1)) - weights)
    constant = 1.5 * np.linalg.slogdet(omega / (2 * np.pi))[1]
    assert distribution.shape == (2, 4)
    assert_density_matches(
        harness, distribution, x, constant - x.ravel() @ precision @ x.ravel() / 2
    )
    shifted = harness.make_variable(x + np.array([[1], [-1]]))
    assert has_zero_density(harness.evaluate(distribution.log_density(shifted)))


@pytest.mark.parametrize("size", [5, 40])
def test_negative_weights_give_second_order_random_walk(size):
    harness, x = GraphHarness(), np.random.default_rng(size).standard_normal(size) / 4
    arguments = [*encode_map(build_second_order_weights(size)), harness.make_variable(4.0)]
    distribution = build_distribution(harness, "car.normal", arguments)
    expected = stats.norm(0, 0.5).logpdf(np.diff(x, 2)).sum()
    assert_density_matches(harness, distribution, x - x.mean(), expected)
    ((direction,),) = list_flat_directions(distribution)
    trend = np.linspace(-1, 1, size)
    np.testing.assert_allclose(direction / direction[-1], trend, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "rank", "shift", "flat_count"),
    [([], 2, 3.0, 2), ([1], 3, 3.0, 2), ([-1, 0], 2, 3.0, 2), ([2, 1], 2, 0.0, 1)],
)
def test_dcar_normal_uses_its_optional_arguments(options, rank, shift, flat_count):
    harness, weights = GraphHarness(), linalg.block_diag(draw_weights(4, 3), 0)
    arguments = [*encode_map(weights), harness.make_variable(3.0), *options]
    distribution = build_distribution(harness, "dcar_normal", arguments)
    squares = (weights * np.subtract.outer(VALUES, VALUES) ** 2).sum() / 2
    expected = rank / 2 * np.log(3 / (2 * np.pi)) - 1.5 * squares
    assert_density_matches(harness, distribution, VALUES + shift, expected)
    assert len(list_flat_directions(distribution)[0]) == flat_count
    shifted = distribution.log_density(harness.make_variable(VALUES + 1))
    assert has_zero_density(harness.evaluate(shifted)) == (shift == 0)


def compute_covariance(name, sites, tau, *parameters):
    distances = np.hypot(*(np.subtract.outer(x, x) for x in sites))
    if name == "spatial.exp":
        return np.exp(-((parameters[0] * distances) ** parameters[1])) / tau
    angles = 2 * np.arccos(np.minimum(distances / parameters[0], 1))  # of the circular segments
    return (angles - np.sin(angles)) / (np.pi * tau)


KERNELS = [("spatial.exp", [2.0, 0.7, 1.4]), ("spatial.disc", [0.5, 1.7])]


@pytest.mark.parametrize(("name", "parameters"), KERNELS)
def test_gaussian_process_matches_dense_normal(name, parameters):
    harness = GraphHarness()
    arguments = [harness.make_variable(MEAN), *SITES, *map(harness.make_variable, parameters)]
    covariance = compute_covariance(name, SITES, *parameters)
    distribution = build_distribution(harness, name, arguments)
    assert_normal_matches(harness, distribution, VALUES, MEAN, covariance)


@pytest.mark.parametrize(("name", "parameters"), KERNELS)
def test_predictions_match_conditional_normal(name, parameters):
    harness, new_mean = GraphHarness(), np.array([0.2, 0.4])
    precision = np.linalg.inv(compute_covariance(name, np.hstack([SITES, NEW_SITES]), *parameters))
    covariance = np.linalg.inv(precision[4:, 4:])
    mean = new_mean - covariance @ precision[4:, :4] @ (VALUES - MEAN)
    field = [harness.make_variable(VALUES), MEAN, *SITES, *map(harness.make_variable, parameters)]
    joint = build_distribution(harness, "spatial.pred", [new_mean, *NEW_SITES, *field])
    assert_normal_matches(harness, joint, [0.1, 0.6], mean, covariance)
    single = build_distribution(harness, "spatial.unipred", [0.2, *NEW_SITES[:, 0], *field])
    assert_normal_matches(harness, single, 0.1, mean[:1], covariance[:1, :1])
    repeated = build_distribution(harness, "spatial.pred", [MEAN, *SITES, *field])
    np.testing.assert_allclose(harness.evaluate(repeated.draw(1))[0], VALUES, atol=1e-3)


def test_dpois_conv_is_poisson_in_the_sum():
    harness = GraphHarness()
    distribution = build_distribution(harness, "dpois.conv", [harness.make_variable([0.5, 2, 1])])
    density = distribution.log_density(harness.make_constant(4))
    assert harness.evaluate(density) == pytest.approx([stats.poisson(3.5).logpmf(4)])
    assert call_function("logdensity.pois.conv", 4, [0.5, 2, 1]) == harness.evaluate(density)[0]
    harness.assert_gradient_matches(density)
    draws = harness.evaluate(distribution.draw(DRAW_COUNT))
    assert [draws.mean(), draws.var()] == pytest.approx([3.5, 3.5], rel=0.1)


PATH = [2, 1, 3, 2]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("car.l1", [[2, 1, 3], [1] * 3, [1, 2, 1], 1], r"sum\(num\) = 4 elements, but have 3"),
        ("car.l1", [[2, 1, 4, 2], [1] * 4, [1, 2, 1], 1], "from 1 to 3, but area 2 lists 4"),
        ("car.l1", [[2, 1, 2.5, 2], [1] * 4, [1, 2, 1], 1], "adj must be whole.*element 3"),
        ("car.l1", [[2, 2, 1], [1] * 3, [2, 1], 1], "area 1 lists 2 as a neighbour more than once"),
        ("mv.car", [PATH, [1, 1, 2, 1], [1, 2, 1], np.eye(2)], "areas 2 and 3 have 2 and 1"),
        ("car.normal", [PATH, [1, 1, -1, -1], [1, 2, 1], 1], "negative eigenvalue"),
        ("dcar_normal", [PATH, [1] * 4, [1, 2, 1], 1, 0.5], "c must be a whole number"),
        ("dcar_normal", [PATH, [1] * 4, [1, 2, 1], 1, 1, 2], "zero_mean must be 0 or 1"),
        ("car.proper", [[0] * 3, [1] * 4, PATH, [1, 2, 1], [1, 0.5, 1], 1, 0], "areas 1 and 2"),
        ("car.proper", [[0] * 3, [1] * 4, PATH, [1, 2, 1], [1, 0, 1], 1, 0], "M must be positive"),
        ("car.proper", [[0] * 2, [1] * 4, PATH, [1, 2, 1], [1] * 3, 1, 0], "mu has 2 elements"),
        ("spatial.exp", [[0] * 3, [0, 1, 0], [2, 2, 2], 1, 1, 1], "sites 1 and 3 have the same"),
        ("spatial.exp", [MEAN, *SITES, 1, 1, 3], "kappa must not exceed 2, but is 3"),
        ("spatial.disc", [MEAN[:3], *SITES, 1, 1], "the same length"),
    ],
)
def test_invalid_arguments_name_the_cause(name, arguments, message):
    with pytest.raises(ShapeError, match=message):
        _ = build_distribution(GraphHarness(), name, arguments).shape
