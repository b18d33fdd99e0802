"""Mixed models whose curve has a symmetry visit each mode as often as its mass requires."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.mcmc.modes import population
from jagslite.mcmc.modes.normal_fits import allocate_normal_fits, step_normal_fits
from jagslite.planner import planner
from jagslite.planner.rules import mode_jumps, pooled_start
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
)

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
TIMES = np.array([0.25, 0.5, 1, 2, 4, 8, 16])
SCALES = np.array([0.3, 0.2])  # of the two log rates, which the mirror mode exchanges


def compute_curves(log_rates):
    """Return the concentrations after an oral dose, which are symmetric in the two rates."""
    a, b = np.exp(log_rates[..., :1]), np.exp(log_rates[..., 1:])
    return 50 * a * b * (np.exp(-b * TIMES) - np.exp(-a * TIMES)) / (a - b)


RNG = np.random.default_rng(0)
Y = compute_curves(RNG.normal([0.4, -2.0], [0.27, 0.22], (12, 2))) + RNG.normal(0, 0.5, (12, 7))
TEXT = """for (j in 1:12) {
    a[j] ~ dlnorm(m[1], 1 / (s * scales[1])^2)  b[j] ~ dlnorm(m[2], 1 / (s * scales[2])^2)
    for (i in 1:7) {
      shape[j, i] <- (exp(-b[j] * t[i]) - exp(-a[j] * t[i])) / (a[j] - b[j])
      y[j, i] ~ dnorm(50 * a[j] * b[j] * shape[j, i], 4)
    } }
  for (k in 1:2) { m[k] ~ dnorm(0, 0.1) }
  s ~ dunif(0.5, 2)  first <- a[1]"""


@define_case(TEXT, {"m": "NUTS"}, draws=1500, y=Y, t=TIMES, scales=SCALES)
def flip_flop(rng):
    """Integrate each subject on a grid, for draws of (m, s) around each mode."""
    count, axes = 4000, (np.linspace(-1.2, 2.0, 41), np.linspace(-2.8, -1.25, 61))
    log_rates = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    residuals = Y[:, None, None] - compute_curves(log_rates)
    likelihoods = np.exp(-2 * np.square(residuals).sum(axis=-1))
    s, is_mirrored = rng.uniform(0.5, 2, count), rng.random((count, 1)) < 0.5
    proposal = stats.t(5, [0.4, -2.0], 0.1)
    means = proposal.rvs((count, 2), random_state=rng)
    scales = s[:, None] * np.where(is_mirrored, SCALES[::-1], SCALES)
    fast, slow = (stats.norm.pdf(axes[k], means[:, k, None], scales[:, k, None]) for k in (0, 1))
    marginals = np.einsum("nu,juv,nv->nj", fast, likelihoods, slow, optimize=True)
    log_weights = np.log(marginals).sum(axis=1) - 0.05 * np.square(means).sum(axis=1)
    log_weights -= proposal.logpdf(means).sum(axis=1)
    first = (fast[:, :, None] * likelihoods[0] * slow[:, None]).reshape(count, -1).cumsum(axis=1)
    cells = (first < rng.random((count, 1)) * first[:, -1:]).sum(axis=1)
    rates = np.exp(log_rates.reshape(-1, 2)[cells])
    return log_weights, {
        "m": np.where(is_mirrored, means[:, ::-1], means),
        "s": s,
        "first": np.where(is_mirrored[:, 0], rates[:, 1], rates[:, 0]),
    }


def test_both_modes_of_the_reference_matter():
    log_weights, values = flip_flop.reference(np.random.default_rng(0))
    assert 0.05 < special.softmax(log_weights) @ (values["m"][:, 0] < -1) < 0.95


@pytest.fixture
def no_joint_search(monkeypatch):
    """Leave the jumps to the kernel under test, as in a model with more subjects."""
    rules = tuple(each for each in planner.DEFAULT_RULES if each is not mode_jumps.add_mode_jumps)
    monkeypatch.setattr(planner, "DEFAULT_RULES", rules)


def test_modes_are_weighted_by_their_masses(no_joint_search):
    assert_posterior_matches(flip_flop)


def test_wrong_proposal_density_is_detected(no_joint_search, monkeypatch):
    store_modes = population.store_modes

    def store_wrong_modes(mixture, *arguments):
        store_modes(mixture, *arguments)
        mixture.log_coefficients[0, 1] -= 2.0

    monkeypatch.setattr(population, "store_modes", store_wrong_modes)
    assert_posterior_differs(flip_flop)


def test_restored_chain_continues():
    assert_restored_chain_continues(flip_flop.build_model(), warmup_steps=(0, 30, 25, 50))


def compute_mirrored_fractions():
    """Return each chain's time in a mode with the wrong scales, whose mass is below 1e-8."""
    rng = np.random.default_rng(1)
    y = compute_curves(rng.normal([0.4, -2.0], [0.5, 0.08], (40, 2))) + rng.normal(0, 0.5, (40, 7))
    data = {"y": y, "t": TIMES, "scales": [0.5, 0.08]}
    text = f"model {{ {TEXT.replace('1:12', '1:40')} }}"
    model = jagslite.Model(text, data, inits={"m": [-2.0, 0.4]}, chains=2, seed=1, cores=1)
    model.update(200)
    return (np.asarray(model.sample(50, monitor=["m"])["m"])[..., 0] < -1).mean(axis=1)


def test_chain_leaves_a_negligible_mode():
    assert not compute_mirrored_fractions().any()


def test_chain_stays_in_a_negligible_mode_without_jumps(monkeypatch):
    monkeypatch.setattr(pooled_start, "_build_population_jumps", lambda *_: [])
    assert compute_mirrored_fractions().all()


def test_curve_without_a_symmetry_gets_no_jumps():
    text = TEXT.replace("exp(-a[j] * t[i])) / (a[j] - b[j])", "exp(-1.5 * t[i])) / 1.4")
    model = jagslite.Model(f"model {{ {text} }}", flip_flop.data, chains=1, seed=1)
    model.update(60)
    (state,) = (
        state
        for _, state in model._runner.chains[0].kernel_state.iterate_states()
        if isinstance(state, population.PopulationJumpState)
    )
    assert state.warmup.fit_iteration[0] > 0
    assert not state.parameters.mixture.jump_count[0]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_fits_converge_to_normal_densities(size):
    rng, fits = np.random.default_rng(size), allocate_normal_fits(10, size)
    roots, means = rng.normal(size=(10, size, size + 2)), rng.normal(0, 5, (10, size))
    covariances = roots @ roots.swapaxes(1, 2)
    fits.factors[:] = 0.01 * np.eye(size)
    for _ in range(30):
        points = fits.centers[:, None] + fits.offsets @ fits.factors.swapaxes(1, 2)
        for k in range(10):
            fits.values[k] = stats.multivariate_normal.logpdf(points[k], means[k], covariances[k])
        step_normal_fits(fits)
    np.testing.assert_allclose(fits.centers, means, atol=1e-8)
    np.testing.assert_allclose(fits.factors, np.linalg.cholesky(covariances), atol=1e-8)
