import math
import types

import numba
import numpy as np
import pytest
from scipy import stats

from jagslite.errors import UsageError
from jagslite.library import distribution, find_distribution, function
from tests.library.harness import GraphHarness, call_function, has_zero_density

TABLE = np.array([1.0, 4.0])


def test_function_is_elementwise_and_differentiable():
    @function
    def my_ratio(a, b):
        return a / b

    @function(name="my.hill")
    def hill(dose, half, steepness):
        return 1 / (1 + my_ratio(half, dose) ** steepness)

    assert hill(2, 2, 1) == 0.5
    np.testing.assert_allclose(call_function("my.hill", [1, 2, 4], 2, 1), [1 / 3, 1 / 2, 2 / 3])
    harness = GraphHarness()
    harness.assert_gradient_matches(
        harness.build_call("my.hill", *map(harness.make_variable, (1.5, 2, 0.7)))
    )


def test_exceptions_become_nan():
    @function(smooth=False)
    def my_lookup(k):
        if k < 0:
            raise ValueError("negative")
        return TABLE[int(k)]

    np.testing.assert_array_equal(call_function("my_lookup", [-1, 1, 1e9]), [np.nan, 4, np.nan])


def test_boolean_result_is_converted_to_float():
    function(name="my.positive", smooth=False)(lambda x: x > 0)
    assert list(call_function("my.positive", [-1, 2])) == [0, 1]


def test_redefinition_takes_effect():
    for scale in (2.0, 3.0):
        function(name="my.scaled")(lambda x: scale * x)  # noqa: B023
        assert call_function("my.scaled", 1) == scale


def test_repeated_decoration_reads_current_variables():
    settings = types.ModuleType("settings")

    def my_inner(x):
        return scale * x

    def my_outer(x):
        return my_inner(x) + 10 * settings.inner(x) + 100 * table[0]

    settings.inner, scale, table = my_inner, 1.0, np.ones(1)
    function(my_inner)
    for scale in (2.0, 3.0):
        table[0] = scale
        function(my_outer)
        assert call_function("my_outer", 1) == my_outer(1) == 111 * scale
        assert call_function("my_inner", 1) == 1
    function(my_inner)
    assert call_function("my_inner", 1) == 3


def test_large_array_is_read_at_decoration():
    table = np.ones(200_000)  # Numba refers to an array of this size by its address
    function(name="my.element")(lambda k: table[int(k)])
    table[:] = 2
    assert call_function("my.element", 5) == 1


def test_function_is_callable_from_numba_code():
    @function
    def my_cube(x):
        return x**3

    jitted = numba.njit(lambda x: my_cube(x) + 1)
    function(name="my.cube.plus.one")(lambda x: jitted(x))
    assert call_function("my.cube.plus.one", 2) == 9


def test_distribution_uses_support_and_draw_function():
    @distribution(support=(0, math.inf), draw=lambda generator, s: s * generator.rayleigh())
    def dmyrayleigh(x, s):
        return math.log(x / s**2) - 0.5 * (x / s) ** 2

    harness, reference = GraphHarness(), stats.rayleigh(scale=2)
    batch = harness.make_distribution("dmyrayleigh", [harness.make_variable(2)])
    assert call_function("logdensity.myrayleigh", 1.5, 2) == pytest.approx(reference.logpdf(1.5))
    assert has_zero_density(harness.evaluate(batch.log_density(harness.make_constant(-1))))
    assert np.isfinite(harness.evaluate(batch.log_density(batch.build_support_point())))
    assert stats.kstest(harness.evaluate(batch.draw(2000)), reference.cdf).pvalue > 1e-4
    harness.assert_gradient_matches(batch.log_density(harness.make_variable(1.5)))


def test_discrete_distribution_needs_no_draw_function():
    @distribution(support=(1, math.inf), discrete=True)
    def dmygeom(x, p):
        return math.log(p) + (x - 1) * math.log1p(-p)

    harness = GraphHarness()
    actual = harness.evaluate(
        harness.make_distribution("dmygeom", [0.3]).log_density(harness.make_batch([0, 1.5, 3]))
    )
    np.testing.assert_allclose(actual, [-np.inf, -np.inf, stats.geom(0.3).logpmf(3)])
    assert not find_distribution("dmygeom").can_draw


def call_scipy(x):
    return stats.norm.cdf(x)


def return_nothing(x):
    x + 1


def import_module(x):
    import cmath

    return cmath.exp(x).real


@pytest.mark.parametrize(
    ("decorate", "message"),
    [
        (lambda: function(call_scipy), "Numba cannot compile `call_scipy`: .*norm"),
        (lambda: function(return_nothing), "Numba cannot compile `return_nothing`"),
        (lambda: function(import_module), "Numba cannot compile `import_module`"),
        (lambda: function(name="exp")(lambda x: x), "already part of the language"),
        (lambda: function(lambda x: x), "not a name that a model can use"),
        (lambda: function(name="f")(lambda *x: 1), "positional arguments"),
        (lambda: function(math.erf), "expected a Python function"),
        (lambda: distribution(name="dmy", support=(1, 0))(lambda x: 0), "the lower first"),
        (
            lambda: distribution(name="dmy", draw=lambda g: 0)(lambda x, a: 0),
            r"must take \(generator, a\)",
        ),
    ],
)
def test_invalid_definition_raises_usage_error(decorate, message):
    with pytest.raises(UsageError, match=message):
        decorate()
