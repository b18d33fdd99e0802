import csv

import arviz
import numpy as np
import pytest

from jagslite.errors import Error, UsageError
from jagslite.extras import import_optional_module

B = np.random.default_rng(0).normal(size=(2, 5, 2, 3))
LABELS = {"b": (("=1+1", 'x;"y'), None)}


def test_missing_extra_raises_with_the_install_command():
    with pytest.raises(Error, match=r'pip install "\.\[plot\]"'):
        import_optional_module("a_module_that_is_not_installed", "plot")


def test_pandas_has_a_column_per_defined_element(build_fit_from_arrays):
    b = B.copy()
    b[:, :, 0, 0] = np.nan
    fit = build_fit_from_arrays(b=b, s=B[:, :, 0, 0], labels=LABELS)
    table = fit.to_pandas()
    assert list(table.columns[[0, -1]]) == ["b[=1+1,2]", "s"]
    assert table.loc[(2, 4), "b[=1+1,3]"] == B[1, 3, 0, 2]
    for name in table:
        np.testing.assert_array_equal(table[name], fit[name].ravel())


def test_csv_is_exact_and_holds_no_formula(build_fit_from_arrays, tmp_path):
    fit = build_fit_from_arrays(b=B, labels=LABELS)
    fit.to_csv(tmp_path / "draws.csv")
    header, *rows = csv.reader((tmp_path / "draws.csv").read_text().splitlines())
    np.testing.assert_array_equal(np.array(rows, float), fit.to_pandas().reset_index())
    assert header == ["chain", "draw", *fit.to_pandas().columns]
    assert all(cell[0].isalpha() for cell in header)


def test_unwritable_path_raises_usage_error(build_fit_from_arrays, tmp_path):
    with pytest.raises(UsageError, match="cannot write"):
        build_fit_from_arrays(b=B).to_csv(tmp_path / "absent" / "draws.csv")


def test_xarray_coordinates_are_labeled_or_one_based(build_fit_from_arrays):
    dataset = build_fit_from_arrays(b=B, draw=B[:, :, 0, 0], labels=LABELS).to_xarray()
    assert dataset["b"].sel(chain=2, draw=1, b_dim_0="=1+1", b_dim_1=3) == B[1, 0, 0, 2]
    assert dataset["draw_"].shape == (2, 5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("has_missing_value", [False, True])
def test_arviz_loo_equals_fit_loo(normal_mean, y, has_missing_value):
    fit = normal_mean(np.insert(y, 1, np.nan) if has_missing_value else y)
    data = fit.to_arviz(predictive=True, prior=False)
    loo = arviz.loo(data)
    elpd = loo.elpd_loo if arviz.__version__.startswith("0.") else loo.elpd
    assert elpd == pytest.approx(fit.loo().elpd, abs=0.01)
    assert data.posterior_predictive["y"].shape == (4, 1000, 25)
    np.testing.assert_array_equal(data.observed_data["y"], y)
    assert list(arviz.summary(data).index) == ["mu"]
