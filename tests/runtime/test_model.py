import itertools
import signal
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jagslite
from jagslite.runtime.chain import Chain
from jagslite.runtime.draw_loop import STATISTIC_NAMES
from jagslite.runtime.scheduler import ChainScheduler

TWO_MODES = "model { m ~ dnorm(0, 0.01); y ~ dnorm(m * m, 1.0E4) }"


@pytest.mark.parametrize(
    "options",
    [
        {"chains": 0},
        {"chains": True},
        {"draws": 2.5},
        {"draws": 0},
        {"thin": "2"},
        {"warmup": -1},
        {"seed": -1},
        {"seed": "one"},
        {"cores": 0},
        {"progress": "yes"},
        {"monitor": 3},
        {"monitor": []},
        {"monitor": ["a", None]},
        {"monitor": "mu[21]"},
        {"moments": "nu"},
        {"ess": float("nan")},
        {"max_seconds": 0},
        {"samplers": ["slice"]},
        {"samplers": {"a": 1}},
        {"samplers": {"a": "splice"}},
        {"inits": [{}, {}]},
        pytest.param({"inits": lambda chain, more: {}}, id="inits takes two arguments"),
        {"executor": 4},
        {"checkpoint": "no/such/directory/run.fit"},
    ],
    ids=str,
)
def test_invalid_argument_raises_before_warmup(line, options, monkeypatch):
    monkeypatch.delattr(Chain, "run_iterations")
    with pytest.raises(jagslite.UsageError):
        jagslite.sample(*line, **options)


def test_counts_accept_floats_and_numpy_integers(line):
    fit = jagslite.sample(*line, draws=1e3, chains=np.int32(2), seed=np.uint64(2**63))
    assert list(fit) == ["a", "b", "tau"] and fit["a"].shape == (2, 1000)


def test_disk_limit_raises_before_allocation(line):
    model = jagslite.Model(*line, seed=1)
    model.values(["a", "mu"])
    tracemalloc.start()
    with pytest.raises(jagslite.LimitError, match=r"(?s)GB.*`mu`.*moments"):
        model.sample(10**13, ["a", "mu"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7 and model.iteration == 0 and model.adapting


def test_moments_equal_those_of_the_draws(line):
    traced = jagslite.sample(*line, monitor="mu", thin=2, seed=1)
    averaged = jagslite.sample(*line, monitor=[], moments="mu", thin=2, seed=1)
    mean, variance = averaged.moments["mu"]
    np.testing.assert_allclose(mean, traced["mu"].mean(axis=1))
    np.testing.assert_allclose(variance, traced["mu"].var(axis=1, ddof=1))
    assert not list(averaged) and len(averaged.summary()) == 20


def test_ess_target_extends_the_same_chains(line, assert_same):
    fit = jagslite.sample(*line, draws=100, ess=3000, seed=1, moments="mu")
    table = fit.summary(["a", "b", "tau"])
    assert table[["ess_bulk", "ess_tail"]].min().min() >= 3000 and table["r_hat"].max() <= 1.01
    assert_same(fit, jagslite.sample(*line, draws=fit.draws, seed=1, moments="mu"))


def test_unreachable_ess_target_stops_with_a_warning():
    options = {"inits": [{"m": 10}, {"m": -10}], "chains": 2, "samplers": "gibbs", "seed": 1}
    with pytest.warns(jagslite.ConvergenceWarning, match=r"gave up.*not met by `m`"):
        jagslite.sample(TWO_MODES, {"y": 100}, draws=20, ess=40, **options)


def test_timeout_returns_the_completed_draws(line):
    with pytest.warns(jagslite.JagsliteWarning) as caught:
        fit = jagslite.sample(*line, max_seconds=1e-9, seed=1)
    assert fit.draws == 1 and np.isfinite(fit["a"]).all()
    assert "Warm-up" in str(caught[0].message) and "ran out after 1 " in str(caught[1].message)


@pytest.mark.usefixtures("default_interrupt_handler")
@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_interrupt_returns_a_resumable_fit(line, monkeypatch, assert_same):
    expected = jagslite.sample(*line, thin=5, seed=1, moments="mu")
    calls, record = itertools.count(), Chain.record_draws

    def record_with_interrupt(*arguments, **options):
        if next(calls) == 6:
            signal.raise_signal(signal.SIGINT)
        record(*arguments, **options)

    monkeypatch.setattr(Chain, "record_draws", record_with_interrupt)
    with pytest.warns(jagslite.JagsliteWarning, match="Interrupted"):
        partial_fit = jagslite.sample(*line, thin=5, seed=1, moments="mu", cores=1)
    assert (
        0 < partial_fit.draws < 1000
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    assert_same(jagslite.resume(partial_fit), expected)


@pytest.mark.filterwarnings("error:.*cannot be replayed")
def test_run_stopped_between_draws_is_replayed_exactly(line, monkeypatch):
    def run_seven_iterations(self, label, iteration_count, run_chunk, on_chunk):
        run_chunk(0, 7)
        on_chunk(7)

    model = jagslite.Model(*line, samplers={"a": "nuts", "b": "nuts"}, seed=1)
    model.update(200)
    with monkeypatch.context() as patch, pytest.warns(jagslite.JagsliteWarning, match="ran out"):
        patch.setattr(ChainScheduler, "run_chunks", run_seven_iterations)
        fit = model.sample(10, "deviance", thin=3, check=False)
    assert (fit.draws, model.iteration) == (2, 207)
    np.testing.assert_allclose(-2 * fit.log_likelihood()["y"].sum(axis=2), fit["deviance"])


def test_invalid_prediction_warns_with_its_line():
    text = "model {\n  s ~ dnorm(1, 1)\n  for (i in 1:2) { y[i] ~ dnorm(0, s + 9 * (i == 1)) }\n}"
    with pytest.warns(jagslite.ModelWarning, match=r"line 3: `y\[2\]` is NaN in 1\d\.?\d*%.*dnorm"):
        fit = jagslite.sample(text, monitor=["s", "y"], seed=1)
    np.testing.assert_array_equal(np.isnan(fit["y[2]"]), fit["s"] <= 0)


@pytest.mark.filterwarnings("error")
def test_undefined_element_is_nan_without_a_warning():
    fit = jagslite.sample("model { y[2] ~ dnorm(0, 1) }", seed=1)
    assert np.isnan(fit["y"][..., 0]).all()


def test_labels_propagate_to_the_fit(groups):
    fit = jagslite.sample(*groups, monitor=["a", "d", "m"], seed=1)
    assert fit.labels == {"a": [("east", "north", "west")], "d": [("east", "north", "west")]}
    assert fit["a[west]"].mean() == pytest.approx(5, abs=0.6)


def test_text_columns_of_one_axis_share_labels():
    text = """model {
      for (i in 1:2) { y[i] ~ dnorm(a[u[i]] - a[v[i]], 1) }
      for (j in 1:3) { a[j] ~ dnorm(0, 1) }
    }"""
    data = {"y": [1, 2], "u": ["p", "q"], "v": ["q", "r"]}
    fits = [jagslite.sample(text, data, seed=1), *jagslite.sample_each(text, [data], seed=1)]
    assert [fit.labels for fit in fits] == [{"a": [("p", "q", "r")]}] * 2


def test_sample_statistics_describe_each_draw():
    text = "model { for (i in 1:3) { x[i] ~ dnorm(0, 1); y[i] ~ dnorm(x[i], 1) } }"
    options = {"data": {"y": [0, 0, 0]}, "samplers": {"x": "nuts"}, "seed": 1}
    fit = jagslite.sample(text, **options)
    statistics = fit.sample_statistics
    assert {name: x.shape for name, x in statistics.items()} == dict.fromkeys(
        STATISTIC_NAMES, (4, 1000)
    )
    assert np.ptp(statistics["log_density"] + (fit["x"] ** 2).sum(axis=2)) < 1e-9
    thinned = jagslite.sample(text, draws=500, thin=2, **options).sample_statistics
    np.testing.assert_array_equal(thinned["energy"], statistics["energy"][:, 1::2])
    assert not jagslite.sample(text, monitor=[], moments="x", **options).sample_statistics


def test_arviz_export_has_the_sample_statistics():
    text = "model { v ~ dnorm(0, 1); x ~ dnorm(0, 1); y ~ dt(x, exp(-8 * v), 2) }"
    with warnings.catch_warnings(action="ignore"):
        fit = jagslite.sample(text, {"y": 0}, warmup=20, draws=200, seed=1)
    sample_stats = fit.to_arviz(log_likelihood=False).sample_stats
    np.testing.assert_array_equal(sample_stats["lp"], fit.sample_statistics["log_density"])
    assert tuple(sample_stats["diverging"].sum("draw").values) == fit.divergences != (0,) * 4
    assert sample_stats["diverging"].dtype == bool and sample_stats["tree_depth"].dtype == int
    assert sample_stats["energy"].dims == ("chain", "draw")


def test_improper_posterior_raises_locally_and_on_an_executor():
    text = "model { b ~ dflat(); for (i in 1:3) { y[i] ~ dbern(ilogit(b)) } }"
    with ThreadPoolExecutor(1) as pool:
        for executor in (None, pool):
            with pytest.raises(jagslite.ModelError, match="`b`"):
                jagslite.sample(text, {"y": [1, 1, 1]}, seed=1, executor=executor)


def test_model_has_text_and_html_representations():
    model = jagslite.Model("model { m ~ dnorm(0, 1); y ~ dnorm(m, 1) # <b>\n}", {"y": 1}, seed=1)
    assert "1 observed, 1 stochastic" in repr(model)
    assert "&lt;b&gt;" in model._repr_html_() and "<table>" in model._repr_html_()


def test_sampling_imports_no_slow_modules():
    program = """import sys, jagslite
assert "numba" not in sys.modules
jagslite.sample("model { m ~ dnorm(0, 1); y ~ dnorm(m, 1) }", {"y": 1}, seed=1)
slow_modules = {"pandas", "matplotlib", "xarray", "scipy.stats"}
slow_modules |= {"jagslite.selection", "jagslite.script"}
assert not slow_modules & sys.modules.keys(), slow_modules & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)
