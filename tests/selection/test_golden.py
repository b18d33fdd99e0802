"""Fits by R's varbvs 2.6-8, from the directory that JAGSLITE_VARBVS_GOLDEN names."""

import os
from pathlib import Path

import numpy as np
import pytest

from jagslite.selection import spike_slab

GOLDEN_DIRECTORY = os.environ.get("JAGSLITE_VARBVS_GOLDEN")
pytestmark = pytest.mark.skipif(not GOLDEN_DIRECTORY, reason="JAGSLITE_VARBVS_GOLDEN is not set")


def load_golden(name):
    return dict(np.load(Path(GOLDEN_DIRECTORY) / f"{name}.npz"))


def assert_close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "case",
    [
        *(f"bin_{updates}" for updates in ("fixed", "eta", "sa", "both")),
        *("binz_fixed", "binz_both", "alt_eta", "alt_both", "lin_fixed", "lin_both"),
    ],
)
def test_inner_loop_matches_varbvs(case):
    golden = load_golden("inner")
    kind, updates = case.split("_")
    if kind == "lin":
        options = dict(y=golden["y_linear"], family="gaussian", sigma=2)
        options["update_sigma"] = updates == "both"
    else:
        options = dict(y=golden["y"], eta=golden["eta0"], optimize_eta=updates in ("eta", "both"))
    fit = spike_slab(
        golden["X"],
        Z=golden["Z"] if kind == "binz" else None,
        log10odds=golden["logodds"][:, None] / np.log(10),
        sa=0.5,
        update_sa=updates in ("sa", "both"),
        alpha=golden["alpha0"],
        mu=golden["mu0"],
        alternate=kind == "alt",
        **options,
    )
    (solution,) = fit.solutions
    log_det = np.log(len(golden["X"])) / 2 if kind == "lin" else 0
    assert_close(solution.logw + log_det, golden[f"{case}_logw"])
    assert_close(solution.err, golden[f"{case}_err"])
    for field in ("alpha", "mu", "s", "sa", "sigma" if kind == "lin" else "eta"):
        assert_close(getattr(fit, field)[..., 0], golden[f"{case}_{field}"])


@pytest.mark.parametrize("case", ["bin", "binz", "lin", "bin1"])
def test_outer_loop_matches_varbvs(case):
    golden = load_golden("outer")
    Z, Z_new = (golden["Z"], golden["Z_new"]) if case in ("binz", "lin") else (None, None)
    y, family = (golden["y_linear"], "gaussian") if case == "lin" else (golden["y"], "binomial")
    fit = spike_slab(
        golden["X"],
        y,
        Z,
        family,
        alpha=golden["alpha0"],
        mu=golden["mu0"],
        two_stage=case != "bin1",
    )
    assert fit.iterations.tolist() == golden[f"{case}_iters"].tolist()
    assert_close(fit.log10odds, golden["log10odds"])
    for field in ("logw", "w", "sa", "pip", "beta", "mu_cov", "beta_cov"):
        assert_close(getattr(fit, field), golden[f"{case}_{field}"])
    for field in {"bin": ("alpha", "mu", "s", "eta"), "lin": ("sigma",)}.get(case, ()):
        assert_close(getattr(fit, field), golden[f"{case}_{field}"])
    for kind in ("link",) if case == "lin" else ("link", "response"):
        assert_close(fit.predict(golden["X_new"], Z_new, kind), golden[f"{case}_pred_{kind}"])
    if case == "bin":
        assert_close(fit.one_at_a_time(), golden["bin_indep_alpha"])
        assert_close(fit.intervals(golden["bin_ci_index"]), golden["bin_ci"], 2e-4)


@pytest.mark.parametrize("favored", [0, 1])
def test_correlated_pair_forms_one_credible_set(favored):
    golden = load_golden("small")
    start = np.eye(10)[favored]
    fit = spike_slab(
        golden["X"], golden["y"], log10odds=np.log10(0.25), sa=1, alpha=start, mu=start, tol=1e-8
    )
    assert_close(fit.pip, golden[f"vb{favored}_pip"])
    assert fit.log_evidence < golden["exact_logml"]
    (pair,) = [each for each in fit.credible_sets() if favored in each.variables]
    assert pair.variables.tolist() == [0, 1]
    assert_close(pair.shares, golden["exact_pip"][:2] / golden["exact_pip"][:2].sum(), 0.05)
