import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from jagslite.library import find_distribution, find_function, get_distribution_names
from jagslite.library.reserved_names import RESERVED_NAMES
from tests.library.cases import MULTIVARIATE, SCALAR
from tests.library.harness import GraphHarness, call_function, has_zero_density

LEVELS = np.array([1e-9, 1e-3, 0.11, 0.43, 0.77, 0.999, 1 - 1e-9])
DRAW_COUNT = 4000


def parametrize_cases(predicate=lambda spec: True):
    rows = [row for row in SCALAR if predicate(find_distribution(row[0]))]
    return pytest.mark.parametrize(
        ("name", "parameters", "reference"), rows, ids=[r[0] for r in rows]
    )


def log_density(reference, x):
    return reference.logpmf(x) if hasattr(reference, "pmf") else reference.logpdf(x)


def make_symbolic(harness, parameters):
    """Return variables for the real parameters, except for a constrained intensity matrix."""
    return [p if isinstance(p, int | np.ndarray) else harness.make_variable(p) for p in parameters]


def passes_kolmogorov_test(draws, cdf, is_discrete):
    """Apply Kolmogorov's test at the 1e-4 level, with a randomised transform for counts."""
    levels = cdf(draws)
    if is_discrete:
        levels -= np.random.default_rng(0).random(len(draws)) * (levels - cdf(draws - 1))
    return stats.kstest(levels, "uniform").pvalue > 1e-4


def test_case_table_covers_every_jags_distribution():
    specs = {find_distribution(name) for name in RESERVED_NAMES & {*get_distribution_names()}}
    built_in = {r.name for r in specs if not r.observable}
    tested_separately = {"dflat", "dloglik", "car.normal", "dscaled.wishart"}
    assert built_in - tested_separately <= {row[0] for row in SCALAR + MULTIVARIATE}


@parametrize_cases()
def test_density_matches_reference(name, parameters, reference):
    x, harness = reference.ppf(LEVELS), GraphHarness()
    for arguments in (parameters, make_symbolic(harness, parameters)):
        actual = harness.evaluate(
            harness.make_distribution(name, arguments).log_density(harness.make_batch(x))
        )
        np.testing.assert_allclose(actual, log_density(reference, x), rtol=1e-9, atol=1e-10)


@parametrize_cases(lambda spec: spec.tail)
def test_tails_and_quantiles_match_reference(name, parameters, reference):
    x, harness = reference.ppf(LEVELS), GraphHarness()
    distribution = harness.make_distribution(name, parameters)
    for upper, expected in ((False, reference.cdf(x)), (True, reference.sf(x))):
        actual = np.exp(harness.evaluate(distribution.log_tail(harness.make_batch(x), upper)))
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-15)
        np.testing.assert_allclose(actual[1:-1], expected[1:-1], rtol=1e-9, atol=1e-15)
    actual = harness.evaluate(distribution.quantile(harness.make_batch(special.logit(LEVELS))))
    np.testing.assert_allclose(actual, x, rtol=2e-6)
    np.testing.assert_allclose(actual[1:-1], x[1:-1], rtol=1e-9)


@parametrize_cases(lambda spec: spec.tail and not spec.parameters[-1].rank)
def test_derived_functions_match_reference_at_boundaries(name, parameters, reference):
    x, (low, high), stem = reference.ppf(0.43), reference.support(), name[1:]
    assert call_function(f"logdensity.{stem}", x, *parameters) == pytest.approx(
        log_density(reference, x)
    )
    assert call_function(name, x, *parameters) == pytest.approx(math.exp(log_density(reference, x)))
    ends = call_function(f"p{stem}", [-np.inf, low - 1, x, high, high + 1, np.inf], *parameters)
    np.testing.assert_allclose(ends, [0, 0, reference.cdf(x), 1, 1, 1])
    quantiles = call_function(f"q{stem}", [-0.1, 0, reference.cdf(x), 1, 2], *parameters)
    np.testing.assert_allclose(quantiles, [np.nan, low, x, high, np.nan])
    if low > -np.inf:
        assert call_function(f"logdensity.{stem}", low - 1, *parameters) == -np.inf


@parametrize_cases()
def test_support_and_support_point_match_reference(name, parameters, reference):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, parameters)
    low, high = (harness.evaluate(end)[0] for end in distribution.build_support_bounds())
    assert (low, high) == (reference.support() if name != "dnormmix" else (-np.inf, np.inf))
    assert (
        reference.ppf(0.01)
        <= harness.evaluate(distribution.build_support_point())[0]
        <= reference.ppf(0.99)
    )
    outside = [low - 1, high + 1, np.nan] + [low + 0.5] * distribution.spec.discrete
    assert has_zero_density(harness.evaluate(distribution.log_density(harness.make_batch(outside))))


@parametrize_cases()
def test_draws_match_reference_distribution(name, parameters, reference):
    harness = GraphHarness()
    draws = harness.evaluate(harness.make_distribution(name, parameters).draw(DRAW_COUNT))
    assert passes_kolmogorov_test(draws, reference.cdf, hasattr(reference, "pmf"))


def test_kolmogorov_test_rejects_wrong_scale():
    harness = GraphHarness()
    assert not passes_kolmogorov_test(
        harness.evaluate(harness.make_distribution("dnorm", [0, 1.5]).draw(DRAW_COUNT)),
        stats.norm.cdf,
        False,
    )


@parametrize_cases(lambda spec: spec.tail)
@pytest.mark.parametrize("levels", [(0.35, None), (None, 0.8), (0.2, 0.9)])
def test_truncated_density_and_draws_match_reference(name, parameters, reference, levels):
    harness, is_discrete = GraphHarness(), hasattr(reference, "pmf")
    lower, upper = (None if level is None else reference.ppf(level) for level in levels)
    distribution = harness.make_distribution(name, parameters, lower, upper)
    below = 0 if lower is None else reference.cdf(lower - is_discrete)
    mass = (1 if upper is None else reference.cdf(upper)) - below
    x = reference.ppf(0.6)
    expected = log_density(reference, x) - math.log(mass)
    assert harness.evaluate(distribution.log_density(harness.make_constant(x))) == pytest.approx(
        [expected]
    )
    assert has_zero_density(
        harness.evaluate(
            distribution.log_density(
                harness.make_constant(upper + 1 if lower is None else lower - 1)
            )
        )
    )
    probability = (reference.cdf(x) - below) / mass
    assert np.exp(
        harness.evaluate(distribution.log_mass(None, harness.make_constant(x)))
    ) == pytest.approx([probability])
    assert np.isfinite(
        harness.evaluate(distribution.log_density(distribution.build_support_point()))
    )
    draws = harness.evaluate(distribution.draw(DRAW_COUNT // 4))
    assert passes_kolmogorov_test(draws, lambda x: (reference.cdf(x) - below) / mass, is_discrete)


@parametrize_cases()
def test_invalid_parameter_violates_constraint(name, parameters, reference):
    spec, x = find_distribution(name), reference.ppf(0.43)
    for k, parameter in enumerate(spec.parameters):
        for invalid_value in [np.nan] + [-1.0] * bool(parameter.domain):
            harness = GraphHarness()
            invalid_parameter = harness.make_variable(
                np.full(np.shape(parameters[k]), invalid_value)
            )
            distribution = harness.make_distribution(
                name, [*parameters[:k], invalid_parameter, *parameters[k + 1 :]]
            )
            if parameter.domain:
                assert has_zero_density(
                    harness.evaluate(distribution.log_density(harness.make_constant(x)))
                )
                assert np.isnan(harness.evaluate(distribution.draw(3))).all()
                failed = [
                    text
                    for text, term in distribution.build_parameter_constraints()
                    if harness.evaluate(term)[0] != 0
                ]
                assert f" {parameter.name} must" in failed[0]
            if spec.tail and (parameter.domain or invalid_value != invalid_value):
                assert np.isnan(
                    harness.evaluate(distribution.truncate(harness.make_constant(x), None).draw(3))
                ).all()


@parametrize_cases()
def test_density_gradient_matches_finite_differences(name, parameters, reference):
    harness, x = GraphHarness(), reference.ppf(0.43)
    distribution = harness.make_distribution(name, make_symbolic(harness, parameters))
    harness.assert_gradient_matches(
        distribution.log_density(
            harness.make_constant(x) if hasattr(reference, "pmf") else harness.make_variable(x)
        )
    )


@parametrize_cases(lambda spec: spec.tail)
def test_mass_and_quantile_gradients_match_finite_differences(name, parameters, reference):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, make_symbolic(harness, parameters))
    if distribution.spec.discrete:
        a, b = (harness.make_constant(reference.ppf(level)) for level in (0.35, 0.69))
    else:
        a, b = (harness.make_variable(reference.ppf(level)) for level in (0.35, 0.69))
        harness.assert_gradient_matches(distribution.quantile(harness.make_variable(0.7)), 2e-5)
    harness.assert_gradient_matches(
        distribution.log_mass(a, b)
        + 2 * distribution.log_mass(None, a)
        + distribution.log_mass(b, None),
        2e-5,
    )


FAR_TAIL_CASES = [
    ("dnorm", [0, 1], 40, np.inf),
    ("dnorm", [0, 1], -1000.001, -1000),
    ("dlnorm", [0, 400], 10, np.inf),
    ("dlogis", [0, 1], 900, 902),
    ("dexp", [2], 800, np.inf),
    ("dexp", [2], 0, 1e-30),
    ("dweib", [2, 1], 40, np.inf),
    ("dgamma", [3.5, 1], 2000, np.inf),
    ("dgamma", [300, 1], 0, 1),
    ("dbeta", [900, 3.5], 0, 0.2),
    ("dbeta", [3.5, 900], 0.8, 1),
    ("dt", [0, 1, 2000], 80, np.inf),
    ("dnchisqr", [3, 2], 2000, np.inf),
    ("dpois", [2], 400, np.inf),
    ("dpois", [2000], 0, 30),
    ("dbin", [0.1, 2000], 1500, np.inf),
    ("dnegbin", [0.5, 3], 2000, np.inf),
]


@pytest.mark.parametrize(("name", "parameters", "lower", "upper"), FAR_TAIL_CASES)
def test_truncation_is_normalized_when_mass_underflows(name, parameters, lower, upper):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, parameters, lower, upper)
    draws = harness.evaluate(distribution.draw(1000))
    padding = 3 * np.ptp(draws)
    low, high = max(lower, draws.min() - padding), min(upper, draws.max() + padding)
    is_discrete = distribution.spec.discrete
    grid = np.arange(low, high + 1) if is_discrete else np.linspace(low, high, 4001)
    density = np.exp(harness.evaluate(distribution.log_density(harness.make_batch(grid))))
    cdf = (
        density.cumsum()
        if is_discrete
        else integrate.cumulative_simpson(density, x=grid, initial=0)
    )
    assert cdf[-1] == pytest.approx(1, abs=1e-3 if is_discrete else 1e-6)
    assert passes_kolmogorov_test(draws, lambda x: np.interp(x, grid, cdf, left=0), is_discrete)


@pytest.mark.parametrize(
    ("name", "parameters", "x", "expected"),
    [
        ("dbeta", [0.5, 1], [0, 1], [np.inf, math.log(0.5)]),
        ("dbeta", [2, 2], [0, 1], [-np.inf, -np.inf]),
        ("dgamma", [1, 3], [0], [math.log(3)]),
        ("dexp", [3], [0], [math.log(3)]),
        ("dweib", [1, 3], [0], [math.log(3)]),
        ("dlnorm", [0, 1], [0], [-np.inf]),
        ("dunif", [1, 3], [1, 3], [-math.log(2)] * 2),
        ("dbern", [0], [0, 1], [0, -np.inf]),
        ("dbern", [1], [0, 1], [-np.inf, 0]),
        ("dbin", [0.3, 0], [0, 1], [0, -np.inf]),
        ("dbin", [1, 4], [3, 4], [-np.inf, 0]),
        ("dpois", [0], [0, 1], [0, -np.inf]),
        ("dnegbin", [0.3, 0], [0, 1], [0, -np.inf]),
        ("dnegbin", [1, 2], [0, 1], [0, -np.inf]),
        ("dgampois", [0, 2], [0, 1], [0, -np.inf]),
        ("dgampois", [3, 1e15], [2], [stats.poisson(3).logpmf(2)]),
        ("dnchisqr", [2, 3], [0], [-1.5 - math.log(2)]),
        ("dcat", [[2, 0]], [1, 2], [0, -np.inf]),
        ("dcat", [5], [1], [0]),
        ("dnormmix", [[0, 1], [1, 1], [1, 1]], [-100], [stats.norm.logpdf(100) - math.log(2)]),
        ("dordered.probit", [0, [40, 41]], [2], [stats.norm.logsf(40)]),
        ("dloglik", [-2.5], [0], [-2.5]),
    ],
)
def test_density_at_boundary_matches_limit(name, parameters, x, expected):
    actual = [call_function(f"logdensity.{name[1:]}", value, *parameters) for value in x]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "parameters", "value"),
    [
        ("dnegbin", [0.3, 0], 0),
        ("dnegbin", [1, 2], 0),
        ("dpois", [0], 0),
        ("dbin", [1, 50], 50),
        ("dcat", [[0, 2, 0]], 2),
    ],
)
def test_degenerate_distribution_draws_single_value(name, parameters, value):
    harness = GraphHarness()
    assert (harness.evaluate(harness.make_distribution(name, parameters).draw(50)) == value).all()


@pytest.mark.parametrize("name", ["dgamma", "dbeta", "dweib", "df", "dscaled.gamma"])
def test_vague_prior_has_valid_support_point_and_draws(name):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, [0.001, 0.001])
    draws = harness.evaluate(distribution.draw(1000))
    assert ((draws > 0) & (draws < distribution.spec.high)).all()
    assert np.isfinite(
        harness.evaluate(distribution.log_density(distribution.build_support_point()))
    )
    assert harness.evaluate(
        harness.make_distribution("dgamma", [0.001, 0.001]).build_support_point()
    ) == [1]


def test_fractional_bound_on_count_is_rounded_inward():
    harness = GraphHarness()
    actual = harness.evaluate(
        harness.make_distribution("dpois", [2], 0.5).log_density(harness.make_constant(3))
    )
    assert actual == pytest.approx([stats.poisson(2).logpmf(3) - math.log(1 - math.exp(-2))])


@pytest.mark.parametrize(
    ("name", "parameters", "x", "phrase"),
    [
        ("dbern", [0.5], 2, "the value must not exceed 1"),
        ("dpois", [2], -1, "the value must not be below 0"),
        ("dpois", [2], 1.5, "the value must be a whole number"),
        ("dexp", [2], -1, "the value must not be below 0"),
        ("dbin", [0.5, 3], 4, "the value must not exceed the size n"),
        ("dcat", [[1, 1]], 1.7, "the value must be a whole number"),
        ("dcat", [[1, 1]], 3, "the value must not exceed the number of categories"),
        ("dmulti", [[1, 1], 3], [1, 1], "the values must sum to the size n"),
        ("ddirch", [[1, 1]], [0.5, 0.6], "the values must sum to 1"),
        ("ddirch", [[1, 0]], [0.5, 0.5], "the value must be 0 where alpha is 0"),
        (
            "dwish",
            [np.eye(2), 3],
            [[1, 2], [2, 1]],
            "the value must be symmetric and positive definite",
        ),
    ],
)
def test_invalid_value_names_violated_constraint(name, parameters, x, phrase):
    harness = GraphHarness()
    distribution, x = harness.make_distribution(name, parameters), harness.make_constant(x)
    assert has_zero_density(harness.evaluate(distribution.log_density(x)))
    assert [
        text
        for text, term in distribution.build_value_constraints(x)
        if harness.evaluate(term)[0] != 0
    ] == [phrase]


def test_probability_above_one_is_invalid_without_failures():
    harness = GraphHarness()
    distribution = harness.make_distribution(
        "dbin", [harness.make_variable(1.2, low=0, high=1.5), 5]
    )
    assert has_zero_density(harness.evaluate(distribution.log_density(harness.make_constant(5))))


def test_derived_functions_broadcast():
    x = np.array([[1.0, 2, 3], [0.5, 0.2, 0.1]])
    np.testing.assert_allclose(call_function("logdensity.norm", x, 0, 1), stats.norm.logpdf(x))
    np.testing.assert_allclose(call_function("dexp", 1, x), x * np.exp(-x))
    np.testing.assert_allclose(call_function("pt", 0, 0, x, x), np.full(x.shape, 0.5), strict=True)


def test_invalid_arguments_of_derived_functions_give_nan():
    assert np.isnan(
        [
            call_function("dbin", 1, 0.5, 2.5),
            call_function("pnorm", 0, 0, -1),
            call_function("qgamma", 0.5, 0, 1),
        ]
    ).all()
    assert find_function("pbinom") is None


def test_truncation_without_mass_violates_constraint():
    harness = GraphHarness()
    for distribution in (
        harness.make_distribution("dbern", [0], 1),
        harness.make_distribution("dnorm", [0, 1], 1, 1),
    ):
        assert has_zero_density(
            harness.evaluate(distribution.log_density(harness.make_constant(1)))
        )
        assert harness.evaluate(distribution.build_parameter_constraints()[-1][1]) == [-np.inf]
    assert np.isnan(
        harness.evaluate(harness.make_distribution("dcat", [[1, 0, 1]], 2, 2).draw(3))
    ).all()


def test_log_mass_supports_infinite_bounds_in_some_rows():
    harness, reference = GraphHarness(), stats.weibull_min([2, 3, 1, 2])
    lower, upper = np.array([-np.inf, 0.5, 0.3, 0]), np.array([1, np.inf, 0.9, np.inf])
    distribution = harness.make_distribution("dweib", [harness.make_batch([2, 3, 1, 2]), 1])
    expected = np.log(reference.cdf(upper) - reference.cdf(lower))
    for arguments in (harness.make_batch, lambda ends: harness.make_variable(ends)[0]):
        np.testing.assert_allclose(
            harness.evaluate(distribution.log_mass(arguments(lower), arguments(upper))), expected
        )
    assert harness.evaluate(
        distribution.take([2]).log_mass(None, harness.make_constant(1))
    ) == pytest.approx([math.log(1 - 1 / math.e)])


def test_constraints_implied_by_bounds_fold_to_zero():
    harness = GraphHarness()
    distribution = harness.make_distribution("dbin", [harness.make_variable(0.3, low=0, high=1), 5])
    for _, term in (
        distribution.build_parameter_constraints()
        + distribution.build_value_constraints(harness.make_constant(2))
    ):
        assert term.values == [0]


def test_flat_prior_supports_truncation():
    harness = GraphHarness()
    distribution = harness.make_distribution("dflat", [], lower=2)
    assert list(harness.evaluate(distribution.log_density(harness.make_batch([1, 5])))) == [
        -np.inf,
        0,
    ]
    assert (
        harness.evaluate(distribution.build_support_point()) == [3]
        and not distribution.spec.can_draw
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.floats(0.2, 500),
    st.floats(0.2, 500),
    st.floats(-100, 100),
    st.sampled_from(["dgamma", "df", "dweib"]),
)
def test_quantiles_invert_tails(a, b, log_odds, name):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, [a, b])
    x = distribution.quantile(harness.make_constant(log_odds))
    actual = harness.evaluate(distribution.log_tail(x, False) - distribution.log_tail(x, True))
    if harness.evaluate(x)[0] > 1e-300:
        assert actual == pytest.approx([log_odds], abs=1e-7)
