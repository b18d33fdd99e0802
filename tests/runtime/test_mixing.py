"""A slow chain repeats its kernel within each iteration, and a fast one does not."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jagslite
from jagslite.results.diagnostics import compute_mean_ess
from jagslite.runtime import mixing
from jagslite.runtime.chain import Chain

# Gibbs sampling of a and b has an autocorrelation time of about 100 transitions.
RIDGE = "model { a ~ dnorm(0, 1) b ~ dnorm(0, 1) y ~ dnorm(a + b, 100) }"
RIDGE_MEAN, RIDGE_VARIANCE = 2 / 2.01, 1 - 1 / 2.01
sample_ridge = functools.partial(jagslite.sample, RIDGE, {"y": 2}, samplers="gibbs", seed=1)


def configure_repetition(monkeypatch, **fields):
    monkeypatch.setattr(mixing, "DEFAULT_REPETITION_CONFIG", mixing.RepetitionConfig(**fields))


@pytest.mark.filterwarnings("error")
def test_slow_chain_repeats_and_has_the_exact_posterior():
    fit = sample_ridge()
    counts, draws = fit.sample_statistics["transition_count"], fit["a"]
    assert draws.shape == counts.shape == (4, 1000) and fit.iterations[-1] == 2000
    assert (counts > 3).all() and (counts == counts[:, :1]).all()
    ess = compute_mean_ess(draws[None])[0]
    assert ess > 200
    assert abs(draws.mean() - RIDGE_MEAN) < 4 * np.sqrt(RIDGE_VARIANCE / ess)
    assert abs(draws.var() / RIDGE_VARIANCE - 1) < 4 * np.sqrt(2 / ess)


@pytest.mark.parametrize("limit", [{"max_transition_count": 1}, {"max_operand_count": 100}])
def test_slow_chain_gives_a_warning_without_repetition(monkeypatch, limit):
    configure_repetition(monkeypatch, **limit)
    with pytest.warns(jagslite.ConvergenceWarning):
        assert (sample_ridge().sample_statistics["transition_count"] == 1).all()


def test_warning_reports_the_repetition():
    text = RIDGE.replace("100", "1.0E6")
    with pytest.warns(jagslite.ConvergenceWarning, match="already has up to 64 transitions"):
        jagslite.sample(text, {"y": 2}, samplers="gibbs", seed=1)


@pytest.mark.parametrize("seed", range(5))
def test_fast_chain_does_not_repeat(seed):
    text = """model { m ~ dnorm(0, 0.01) s ~ dunif(0, 10)
      for (i in 1:20) { y[i] ~ dt(m, pow(s, -2), 4) } }"""
    fit = jagslite.sample(text, {"y": np.random.default_rng(seed).normal(size=20)}, seed=seed)
    assert (fit.sample_statistics["transition_count"] == 1).all()


def test_repeated_transitions_equal_consecutive_iterations():
    compiled = jagslite.Model(RIDGE, {"y": 2}, samplers="gibbs")._compiled
    single, repeated = (Chain.from_initial_values(compiled, 7, {}) for _ in range(2))
    for chain in (single, repeated):
        chain.end_adaptation()
    repeated.mixing.repetition.transition_count[0] = 3
    single.run_iterations(30)
    repeated.run_iterations(10)
    assert repeated.context.iteration == 10
    np.testing.assert_array_equal(repeated.context.state, single.context.state)


def test_repetition_does_not_depend_on_how_the_run_is_made(tmp_path):
    expected = sample_ridge()
    with ThreadPoolExecutor(1) as executor:
        np.testing.assert_array_equal(sample_ridge(executor=executor)["a"], expected["a"])
    with warnings.catch_warnings(action="ignore"):
        partial = sample_ridge(draws=300, monitor="b")
        thinned = sample_ridge(draws=500, thin=2)
    np.testing.assert_array_equal(thinned["a"], expected["a"][:, 1::2])
    partial.save(tmp_path / "partial.fit")
    np.testing.assert_array_equal(
        jagslite.resume(tmp_path / "partial.fit", 700)["b"], expected["b"]
    )


@pytest.mark.parametrize("iteration", [333, 400, 790, 950])
def test_restored_warmup_makes_the_same_choice(iteration):
    compiled = jagslite.Model(RIDGE, {"y": 2}, samplers="gibbs")._compiled
    original = Chain.from_initial_values(compiled, 7, {})
    original.run_iterations(iteration)
    restored = Chain.from_state(compiled, original.copy_state())
    for chain in (original, restored):
        chain.run_iterations(1000 - iteration)
        chain.end_adaptation()
    assert restored.transition_count > 1
    np.testing.assert_equal(restored.copy_state(), original.copy_state())


@pytest.mark.parametrize("time", [10, 25, 60])
def test_estimate_recovers_the_autocorrelation_time(time):
    rng, correlation = np.random.default_rng(time), ((time - 1) / (time + 1)) ** 5
    rows = rng.normal(size=(20_000, 3))
    for k in range(1, len(rows)):
        rows[k, 1] += correlation * rows[k - 1, 1]
    rows[:, 2] = 4.0
    with np.errstate(invalid="ignore"):
        estimate = mixing.estimate_autocorrelation_time(rows, np.arange(3))
    assert estimate == pytest.approx(time, rel=0.15)


def test_ranks_of_ties_are_equal():
    rows = np.array([[3.0, 1.0], [-1.0, 1.0], [3.0, 1.0], [9.0, 1.0]])
    assert mixing.compute_ranks(rows).T.tolist() == [[1, 0, 1, 3], [0, 0, 0, 0]]


def test_one_tail_excursion_does_not_dominate_the_ranks():
    rows, groups = np.random.default_rng(0).normal(size=(80, 1)), np.zeros(1, np.int64)
    rows[40:48] += 50
    threshold = mixing.DEFAULT_REPETITION_CONFIG.max_autocorrelation_time
    assert mixing.estimate_autocorrelation_time(rows, groups) > threshold
    assert mixing.estimate_autocorrelation_time(mixing.compute_ranks(rows), groups) < threshold
