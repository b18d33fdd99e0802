import subprocess
import sys

import numpy as np
import pytest

from jagslite.errors import UsageError
from jagslite.results.fit import Fit
from jagslite.results.trace import Trace

B = np.random.default_rng(0).normal(size=(2, 50, 3, 4))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("b", B),
        ("b[]", B),
        ("b[2,3]", B[:, :, 1, 2]),
        (" b[ 2 , ] ", B[:, :, 1]),
        ("b[2:3,4]", B[:, :, 1:, 3]),
        ("b[,1:1]", B[:, :, :, :1]),
        ("b[high,1]", B[:, :, 2, 0]),
        ("b['1',1]", B[:, :, 1, 0]),
        ("b[1,1]", B[:, :, 0, 0]),
        ("b['a, b',2]", B[:, :, 0, 1]),
    ],
)
def test_subscripts_select_parts_of_a_monitor(build_fit_from_arrays, name, expected):
    fit = build_fit_from_arrays(b=B, labels={"b": (("a, b", "1", "high"), None)})
    np.testing.assert_array_equal(fit[name], expected, strict=True)


@pytest.mark.parametrize("name", ["b[0,1]", "b[4,1]", "b[1]", "b[1,2", "b[3:2,1]", "b[1:99999,1]"])
def test_subscript_outside_the_monitor_raises(build_fit_from_arrays, name):
    with pytest.raises(UsageError, match=r"not within the monitored `b\[1:3,1:4\]`"):
        build_fit_from_arrays(b=B)[name]


def test_partial_monitor_keeps_the_model_indices():
    fit = Fit({"b[2,]": Trace(B[:, :, 1], "b", ([2], range(1, 5)))})
    assert list(fit.summary().index) == ["b[2,1]", "b[2,2]", "b[2,3]", "b[2,4]"]
    np.testing.assert_array_equal(fit["b[2,3]"], B[:, :, 1, 2])
    np.testing.assert_array_equal(fit["b[2, ]"], B[:, :, 1])
    assert "b" not in fit
    assert "b[,1]" not in fit


def test_unknown_name_raises_with_a_suggestion(build_fit_from_arrays):
    fit = build_fit_from_arrays(sigma=B[:, :, 0, 0])
    with pytest.raises(UsageError, match="Did you mean `sigma`"):
        fit["sigam"]
    assert fit.get("tau") is None
    assert 0 not in fit


def test_summary_omits_undefined_and_repeated_elements(build_fit_from_arrays):
    b = B.copy()
    b[:, :, 0] = np.nan
    table = build_fit_from_arrays(b=b).summary(["b", "b[2,2]"], quantiles=[0.1])
    assert list(table.index) == [f"b[{i},{j}]" for i in (2, 3) for j in (1, 2, 3, 4)]
    assert table.loc["b[3,2]", "mean"] == pytest.approx(B[:, :, 2, 1].mean())
    assert table.loc["b[3,2]", "sd"] == pytest.approx(B[:, :, 2, 1].std(ddof=1))
    assert table.loc["b[3,2]", "10%"] == pytest.approx(np.quantile(B[:, :, 2, 1], 0.1))


def test_summary_shows_labels(build_fit_from_arrays):
    table = build_fit_from_arrays(
        mu=B[:, :, 0, :2], s=B[:, :, 1, 0], labels={"mu": (("x", "y"),)}
    ).summary()
    assert table["label"].to_dict() == {"mu[1]": "x", "mu[2]": "y", "s": ""}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draws", [1, 3, 4, 5, 50])
def test_summary_handles_constant_infinite_and_few_draws(build_fit_from_arrays, draws):
    x = B[:1, :draws, 0].copy()
    x[:, :, 0], x[:, 0, 1], x[:, 0, 2] = 0.1, np.inf, 1e200
    fit = build_fit_from_arrays(x=x)
    assert fit.summary().loc["x[1]", "mean"] == 0.1
    assert fit.summary().loc["x[2]", "mean"] == np.inf
    assert "x[4]" in str(fit)


def test_printed_summary_resolves_the_sd_of_a_large_mean(build_fit_from_arrays):
    assert "1000000.0" in str(build_fit_from_arrays(x=1e6 + 0.03 + B[:, :, 0, 0] / 100))


def test_invalid_quantiles_raise(build_fit_from_arrays):
    with pytest.raises(UsageError, match="from 0 to 1"):
        build_fit_from_arrays(b=B).summary(quantiles=[2.5, 97.5])


def test_mean_and_sd_from_moments_equal_those_from_draws():
    fit = Fit(
        {"b": Trace.from_array(B, "b")}, moments={"m": (B.mean(axis=1), B.var(axis=1, ddof=1))}
    )
    np.testing.assert_allclose(fit.mean("m"), fit.mean("b"))
    np.testing.assert_allclose(fit.sd("m"), fit.sd("b"))
    assert fit.summary().loc["m[2,3]", "sd"] == pytest.approx(B[:, :, 1, 2].std(ddof=1))


def test_evaluation_without_a_run_raises(build_fit_from_arrays):
    with pytest.raises(UsageError, match="holds only draws"):
        build_fit_from_arrays(b=B).loo()


def test_convergence_check_imports_no_slow_modules():
    code = """
import sys, numpy
from jagslite.results import comparison, convergence, fit, trace
walk = numpy.random.default_rng(0).normal(size=(4, 500)).cumsum(axis=1)
assert convergence.check_convergence(fit.Fit({"x": trace.Trace(walk, "x")}))
print(*{"pandas", "matplotlib", "xarray", "arviz_stats", "scipy.special"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
