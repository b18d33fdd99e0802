import numpy as np
import pytest
from scipy import stats

from jagslite.results.convergence import assess_convergence, check_convergence
from jagslite.results.fit import Fit
from jagslite.results.trace import Trace

pytestmark = pytest.mark.filterwarnings("error")

CONVERGED_TRANSFORMS = {
    "normal": lambda x: x,
    "far from zero": lambda x: 1e9 + x,
    "tiny": lambda x: 1e-30 * x,
    "cauchy": lambda x: stats.cauchy.ppf(stats.norm.cdf(x)),
    "overflowing": lambda x: np.where(x > 3, np.inf, np.exp(100 * x)),
    "rare": lambda x: x > 3,
    "binary": lambda x: x > 0,
    "constant": lambda x: np.full_like(x, 0.1),
    "undefined": lambda x: np.full_like(x, np.nan),
    "rounding": lambda x: 1 + 2e-16 * (x.cumsum(axis=1) > 0),
}


@pytest.mark.parametrize("kind", CONVERGED_TRANSFORMS)
@pytest.mark.parametrize("shape", [(4, 1000, 100), (1, 4001, 3), (64, 200, 3)])
def test_converged_chains_give_no_warning(build_fit_from_arrays, autoregressive, kind, shape):
    assert (
        check_convergence(
            build_fit_from_arrays(x=CONVERGED_TRANSFORMS[kind](autoregressive(0.4, shape)))
        )
        == []
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("width", [5, 200])
@pytest.mark.parametrize("defect", ["slow", "shifted", "drifting", "narrow", "skewed"])
def test_single_unconverged_element_is_named(
    build_fit_from_arrays, autoregressive, defect, width, seed
):
    b = autoregressive(0, (4, 500, width), seed)
    x = b[:, :, 3]
    bad = {
        "slow": autoregressive(0.97, x.shape, seed),
        "shifted": x + np.array([[1], [0], [0], [0]]),
        "drifting": x + np.linspace(0, 2, 500),
        "narrow": x * [[0.05], [1], [1], [1]],
        "skewed": np.exp(2 * autoregressive(0.99, x.shape, seed)),
    }
    b[:, :, 3] = bad[defect]
    assert (
        "not converged for `b[4]`:"
        in check_convergence(build_fit_from_arrays(a=b[:, :, 0], b=b))[0]
    )


def test_warning_names_the_probable_cause(build_fit_from_arrays, autoregressive):
    noise, walk = autoregressive(0, (4, 1000, 2)), autoregressive(0.999, seed=1)
    first = np.array([[1], [0], [0], [0]])

    def get_cause(**arrays):
        return check_convergence(build_fit_from_arrays(**arrays))[1]

    assert "Chain 1 is stuck" in get_cause(a=np.where(first, 0.3, noise[..., 0]))
    swapped = np.where(first[..., None], [5, -5], [-5, 5])
    assert "label switching: `mu[1]` and `mu[2]`" in get_cause(mu=noise + swapped)
    small = noise[..., 0] / 50
    assert "their sum" in get_cause(a=walk, b=3 - walk + small)
    assert "their sum" in get_cause(b=np.stack([walk, small - walk], axis=2))
    assert "their difference" in get_cause(a=walk, b=3 + walk + small)
    assert "their product" in get_cause(a=np.exp(2 * walk), b=np.exp(small - 2 * walk))
    assert "several modes" in get_cause(a=noise[..., 0] + 10 * first)
    assert "move slowly" in get_cause(a=walk, b=autoregressive(0.99, seed=2))


def test_too_few_draws_and_divergences_give_warnings(build_fit_from_arrays, autoregressive):
    assert (
        "Too few draws" in check_convergence(build_fit_from_arrays(a=autoregressive(0, (2, 10))))[0]
    )
    (message,) = check_convergence(
        Fit({"a": Trace(autoregressive(0), "a")}, divergences=[0, 30, 40, 0])
    )
    assert "70 transitions diverged" in message


def test_differing_running_means_give_a_warning():
    mean = np.array([[0.0, 0.0], [0.01, 3.0]])
    fit = Fit({}, iterations=range(1000), moments={"m": (mean, np.ones((2, 2)))})
    assert "1 of the elements of `m`" in check_convergence(fit)[0]


def test_assessment_requires_target_ess_and_rhat(build_fit_from_arrays, autoregressive):
    fit = build_fit_from_arrays(a=autoregressive(0), b=autoregressive(0.5), c=np.ones((4, 1000)))
    assert not assess_convergence(fit, 1000).messages
    min_ess, _, shortfalls = assess_convergence(fit, 2000)
    assert min_ess == pytest.approx(fit.summary().loc["b", "ess_bulk"])
    assert "not met by `b`:" in shortfalls[0]
    shifted = build_fit_from_arrays(a=autoregressive(0) + np.array([[0.5], [0], [0], [0]]))
    assert assess_convergence(shifted, 10).messages
