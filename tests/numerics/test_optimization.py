import numpy as np
import pytest

from jagslite.numerics.optimization import maximize_blocks, maximize_lbfgs, maximize_newton


def build_poisson_problem(seed):
    """Return a concave log density with its derivatives, and its mode."""
    rng = np.random.default_rng(seed)
    design, mode = rng.normal(size=(40, 4)), rng.normal(size=4)
    counts = np.exp(design @ mode)

    def expand_density(theta):
        means = np.exp(design @ theta)
        derivatives = (counts - means) @ design, (design.T * means) @ design
        return counts @ design @ theta - means.sum(), lambda: derivatives

    return expand_density, mode


@pytest.mark.parametrize("seed", range(6))
def test_newton_returns_mode_and_precision(seed):
    expand_density, expected_mode = build_poisson_problem(seed)
    with np.errstate(all="ignore"):
        mode, precision = maximize_newton(expand_density, np.zeros(4))
    assert (mode - expected_mode) @ precision @ (mode - expected_mode) < 2e-3
    np.testing.assert_allclose(precision, expand_density(mode)[1]()[1])


def test_newton_returns_none_for_unbounded_density():
    def expand_density(theta):
        return theta.sum(), lambda: (np.ones(2), np.eye(2))

    assert maximize_newton(expand_density, np.zeros(2)) is None


@pytest.mark.parametrize("seed", range(6))
def test_lbfgs_reaches_typical_set_from_distant_start(seed):
    expand_density, mode = build_poisson_problem(seed)

    def evaluate_density(theta):
        value, compute_derivatives = expand_density(theta)
        return value, compute_derivatives()[0]

    position = maximize_lbfgs(evaluate_density, mode + 5)
    assert evaluate_density(position)[0] > evaluate_density(mode)[0] - len(mode)


@pytest.mark.parametrize("seed", range(3))
def test_blocks_reach_the_mode_whatever_their_scales(seed):
    rng = np.random.default_rng(seed)
    scales, mode = 10 ** rng.uniform(-4, 0, 30), rng.normal(size=30)

    def evaluate_density(x):
        return -0.5 * np.square((x - mode) / scales).sum(), (mode - x) / scales**2

    position, log_mass = maximize_blocks(evaluate_density, np.zeros(30), [np.arange(20)])
    np.testing.assert_allclose(position, np.append(mode[:20], np.zeros(10)), atol=1e-4)
    expected_log_mass = evaluate_density(position)[0] + np.log(scales[:20]).sum()
    assert log_mass == pytest.approx(expected_log_mass, abs=0.01)
