import math

import pytest

import jagslite
from jagslite.library import find_distribution, find_function
from jagslite.runtime.shared_model import find_user_specs
from tests.library.harness import call_function, isolate_registry


def test_user_distribution_replaces_built_in_one_and_its_functions(monkeypatch):
    isolate_registry(monkeypatch)
    assert not find_user_specs("y ~ dgumbel(0, 2)")

    @jagslite.distribution
    def dgumbel(x, location, scale):
        z = (x - location) / scale
        return -math.log(scale) - z - math.exp(-z)

    assert call_function("logdensity.gumbel", 1, 0, 2) == pytest.approx(dgumbel(1, 0, 2))
    assert call_function("dev.gumbel", 1, 0, 2) == pytest.approx(-2 * dgumbel(1, 0, 2))
    assert not any(map(find_function, ["dgumbel", "pgumbel", "qgumbel", "cdf.gumbel"]))
    for text in ("y ~ dgumbel(0, 2)", "z <- pdf.gumbel(1, 0, 2)"):
        assert find_user_specs(text) == [find_distribution("dgumbel")]


def test_user_function_replaces_derived_function(monkeypatch):
    isolate_registry(monkeypatch)
    jagslite.function(name="pgev")(lambda x: x + 1)
    assert call_function("pgev", 1) == 2
    assert find_user_specs("z <- pgev(1)") == [find_function("pgev")]


@pytest.mark.parametrize("name", ["dnorm", "pnorm", "logdensity.wish", "dbinom", "length"])
def test_jags_name_is_reserved(name):
    with pytest.raises(jagslite.UsageError, match="already part of the language"):
        jagslite.function(name=name)(lambda x: x)


def test_saved_fit_does_not_fall_back_to_built_in_definition(tmp_path):
    model, path = "model { x ~ dnorm(0, 1)  y <- pgev(x, 0, 1, 0) }", tmp_path / "saved.fit"
    jagslite.sample(model, monitor="y", chains=1, seed=1).save(path)
    spec = jagslite.load(path).run.record.spec
    assert spec.user_names == () and spec.build_tree()
    with pytest.raises(jagslite.ModelError, match="your own definition of `pgev`"):
        spec._replace(user_names=None).build_tree()  # as in a file that does not list them
    with pytest.MonkeyPatch.context() as monkeypatch:
        isolate_registry(monkeypatch)
        jagslite.function(name="pgev")(lambda x, a, b, c: x)
        jagslite.sample(model, monitor="y", chains=1, seed=1).save(path)
        assert jagslite.load(path).run.record.spec.build_tree()
    with pytest.raises(jagslite.ModelError, match="your own definition of `pgev`"):
        jagslite.load(path).run.record.spec.build_tree()
