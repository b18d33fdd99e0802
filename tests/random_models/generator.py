"""Seeded random models, with data drawn from the model itself so that they are possible."""

import itertools
from typing import NamedTuple

import numpy as np

from tests.random_models.evaluator import Points, UnrolledModel
from tests.random_models.expressions import ExpressionGenerator

_CANDIDATE_COUNT = 8  # prior draws, of which one must be usable as the data


class Case(NamedTuple):
    text: str
    data: dict
    inits: dict  # the values that the data were drawn from


class ModelGenerator(ExpressionGenerator):
    def __init__(self, seed):
        super().__init__(seed)
        self.missing_fractions = {}  # for each observed array, the fraction without data
        self.censoring_indicators = {}  # a time has data only where its censoring indicator is 0
        self.constant_data = {}  # the value that all of a variable is given

    def add_observations(self, right_side, row=True, missing_fraction=None):
        """Declare observed nodes. Rows may be ragged and hold replicates."""
        missing_fraction = (
            self.choose_option(0, 0, 0, 0.3) if missing_fraction is None else missing_fraction
        )
        if row and self.row_count < 10 and self.draw_boolean(0.25):
            name, lengths = (
                self.create_name("y"),
                self.choose_option("2", lambda: self.add_column(1, 2, 3)),
            )
            self.lines.append(
                f"for (i in 1:{self.row_count}) "
                f"{{ for (r in 1:{lengths}) {{ {name}[i,r] ~ {right_side} }} }}"
            )
        else:
            name = self.declare_node("y", "~ " + right_side, row).removesuffix("[i]")
        self.missing_fractions[name] = missing_fraction

    def _declare_observed(self, right_side, missing_fraction=0):
        expression = self.declare_node("y", "~ " + right_side, row=True)
        self.missing_fractions[expression.removesuffix("[i]")] = missing_fraction
        return expression

    def build_continuous_distribution(self):
        real, positive = lambda: self.build_real(True), lambda: self.build_positive(True)
        return self.choose_option(
            *[lambda: f"dnorm({real()}, {self.build_positive(self.draw_boolean(0.3))})"] * 8,
            lambda: (
                f"dnorm({real()}, 0.3 + "
                f"{self.build_probability(True)}){self.build_truncation(True)}"
            ),
            lambda: f"dt({real()}, {positive()}, 3 + {self.build_positive(False)})",
            lambda: f"{self.choose_option('dlogis', 'ddexp')}({real()}, {positive()})",
            lambda: f"dlnorm({real()}, 1 + {positive()})",
            lambda: f"dexp({positive()})" + self.choose_option("", "", " T(,3)"),
            lambda: (
                f"{self.choose_option('dgamma', 'dweib')}(1 + "
                f"{self.build_positive(False)}, {positive()})"
            ),
            lambda: f"dbeta(1 + {positive()}, 1 + {positive()})",
            lambda: f"dunif({self.choose_option(0, lambda: '-' + positive())}, {positive()})",
        )

    def build_discrete_distribution(self):
        p = lambda: self.build_probability(True)  # noqa: E731
        return self.choose_option(
            *[lambda: f"dbern({p()})", lambda: f"dbin({p()}, {self.build_count(True)})"] * 3,
            *[lambda: f"dpois({self.build_nonnegative(True)})"] * 3,
            *[lambda: f"dcat({self.build_weights(True, self.choose_option(2, 3))})"] * 2,
            lambda: (
                f"dpois(0.5 + {self.build_positive(True)})" + self.choose_option(" T(1,)", " T(,4)")
            ),
            lambda: f"dnegbin(0.3 + 0.7 * {p()}, {self.build_positive(True)})",
        )

    def add_standard_likelihood(self):
        self.add_observations(
            self.choose_option(self.build_continuous_distribution, self.build_discrete_distribution)
        )

    def add_abundance(self):
        size = self.declare_node("N", f"~ dpois(3 * {self.build_nonnegative(True)})", row=True)
        self._expressions["count", True].append(size)
        for _ in range(self.choose_option(1, 2)):
            self.add_observations(
                f"dbin({self.build_probability(True)}, "
                f"{self.choose_option(size, size, size, size + ' + 1')})"
            )

    def add_restricted_parameter(self):
        """Add a parameter that is invalid for some values of its parents."""
        real = lambda: f"1 + 0.5 * {self.build_real(True)}"  # noqa: E731
        right_side = self.choose_option(
            lambda: f"dpois({real()})",
            lambda: f"dbern({self.choose_option('0.4 * (@)', 'exp(@ - 2)').replace('@', real())})",
            lambda: f"dbin(0.4 * {self.build_positive(True)}, {self.build_count(True)})",
            lambda: (
                f"dnorm({self.build_real(True)}, "
                f"{self.choose_option(real, lambda: self.build_nonnegative(True))})"
            ),
            lambda: f"dnorm({self.choose_option('sqrt', 'log')}({real()}), 1)",
            lambda: (
                f"{self.choose_option('dgamma', 'dweib', 'dbeta')}({self.build_nonnegative(True)}, "
                "1.5)"
            ),
            lambda: f"dcat(c({real()}, 1, {self.build_probability(True)}))",
            lambda: f"dunif(-1, {real()})",
        )
        self.add_observations(right_side, missing_fraction=0)

    def add_censored_times(self):
        distribution = self.choose_option(
            self.build_continuous_distribution,
            self.build_continuous_distribution,
            lambda: f"dpois({self.build_positive(True)})",
        )
        time, cut = (
            self.declare_node("t", "~ " + distribution, row=True),
            self.add_column(0.4, 1, 2),
        )
        cuts = self.choose_option(cut, cut, "c(0.3, 1)", lambda: self.build_positive(True))
        indicator = self._declare_observed(
            f"dinterval({time}, {cuts})", self.choose_option(0, 0, 0, 0.2)
        )
        if self.draw_boolean(0.6):
            self.censoring_indicators[time.removesuffix("[i]")] = indicator.removesuffix("[i]")
        if self.draw_boolean(0.25):
            self.add_observations(f"dnorm({time}, 0.5)")

    def add_censoring_bounds(self):
        distribution = self.choose_option(
            "dnorm(@, 1)", "dexp(exp(@))", "dpois(exp(@))", "dlogis(@, 2)"
        )
        parent = self.declare_node("a", f"~ dnorm(0.3 * {self.build_real(False)}, 3)")
        bounds = self.choose_option("@,", ",@", "@,2").replace("@", self.add_column(0.2, 0.5, 1))
        time = self.declare_node(
            "t", f"~ {distribution.replace('@', parent)} I({bounds})", row=True
        )
        if self.draw_boolean(0.3):
            self.add_observations(f"dnorm({time}, 0.5)")

    def add_coarsened_data(self):
        def declare_noise(mean=0, precision=1):
            return self.declare_node("t", f"~ dnorm({mean}, {precision})", row=True)

        right_side = self.choose_option(
            lambda: f"dround({declare_noise(self.build_real(True), 2)}, 0)",
            lambda: f"dinterval({self.build_real(True)} + 0.9 * {declare_noise()}, 0)",
            lambda: f"dinterval(0.9 * {self.build_nonnegative(True)}, 0)",
        )
        self._declare_observed(right_side)

    def add_observed_sum(self):
        row = self.row_count < 6 and self.draw_boolean(0.5)
        if self.draw_boolean(0.5):
            priors = [
                self.choose_option(self.build_real_prior(row), "dgamma(2, 2)")
                for _ in range(self.choose_option(2, 3))
            ]
            kind = "real"
        else:
            count = lambda: self.choose_option(  # noqa: E731
                lambda: f"dpois(2 * {self.build_positive(row)})",
                lambda: f"dbin({self.build_probability(row)}, 4)",
            )
            priors, kind = [count() for _ in range(self.choose_option(2, 3))], "count"
        terms = [self.declare_node("u", "~ " + distribution, row) for distribution in priors]
        expression = self.declare_node(
            "y", f"~ {self.choose_option('dsum', 'sum')}({', '.join(terms)})", row
        )
        self.missing_fractions[expression.removesuffix("[i]")] = 0
        self._expressions[kind, row] += terms

    def add_zeros_or_ones_trick(self):
        if self.draw_boolean(0.5):
            right_side, value = (
                (
                    f"dpois(0.2 * ({self.build_real(True)} - "
                    f"{self.add_column(0, 1)})^2 + {self.choose_option(0, 10)})"
                ),
                0,
            )
        else:
            value, right_side = (
                1,
                self.choose_option(
                    lambda: f"dbern({self.build_probability(True)})",
                    lambda: f"dbern(exp(-0.2 * {self.build_real(True)}^2) / 10)",
                    lambda: f"dbern(step({self.build_real(False)} + {self.build_positive(False)}))",
                ),
            )
        self.constant_data[self._declare_observed(right_side).removesuffix("[i]")] = value

    def add_vector_data(self):
        name, size = self.create_name("Y"), self.choose_option(2, 3)
        if self.draw_boolean(0.5):
            means = ", ".join(self.build_real(True) for _ in range(size))
            right_side = f"dmnorm(c({means}), {self.build_precision_matrix(size)})"
        else:
            right_side = f"dmulti({self.build_weights(True, size)}, {self.build_count(True)})"
        self.lines.append(f"for (i in 1:{self.row_count}) {{ {name}[i,1:{size}] ~ {right_side} }}")
        if self.row_count < 10 and self.draw_boolean(0.3):
            self.add_observations(f"dnorm({name}[i,1] - 0.5 * {name}[i,2], 1)")
        else:
            self.missing_fractions[name] = self.choose_option(0, 0, 0.3)

    def add_autoregression(self):
        later_relation = (
            f"~ dnorm({self.build_probability(False)} * @ + "
            f"{self.build_real(True)}, {self.build_positive(False)})"
        )
        series = self._build_recurrence("~ dnorm(0, 1)", later_relation)
        self.missing_fractions[series.removesuffix("[i]")] = self.choose_option(0, 0.3)

    def add_partial_data(self):
        """Add data for some of the latent nodes."""
        names = [
            name for kind in ("binary", "count", 2, 3) for name in self._expressions[kind, True]
        ]
        for name in names[:1]:
            if name[0] in "aN":
                self.missing_fractions[name.removesuffix("[i]")] = 0.6

    def build_text(self):
        special = (
            self.add_abundance,
            self.add_restricted_parameter,
            self.add_censored_times,
            self.add_censoring_bounds,
            self.add_coarsened_data,
        )
        special += (
            self.add_observed_sum,
            self.add_zeros_or_ones_trick,
            self.add_vector_data,
            self.add_autoregression,
        )
        for _ in range(self.choose_option(1, 1, 2, 2, 3) if self.row_count < 10 else 1):
            self.choose_option(*[self.add_standard_likelihood] * 10, *special)
        if self.draw_boolean(0.15):
            self.add_partial_data()
        if self.draw_boolean(0.3):
            self.declare_node(
                "f",
                "~ "
                + self.choose_option(
                    self.build_continuous_distribution, self.build_discrete_distribution
                ),
                row=True,
            )
        order = self.rng.permutation(self.lines) if self.draw_boolean(0.3) else self.lines
        return "model {\n  " + "\n  ".join(order) + "\n}"


def generate_case(seed):
    for attempt in itertools.count():
        generator = ModelGenerator([seed, attempt])
        with np.errstate(all="ignore"):
            if case := _simulate_case(generator, generator.build_text()):
                return case


def _simulate_case(generator, text):
    model = UnrolledModel(text.replace(" I(", " T("), generator.data)
    points = Points(model, {}, generator.rng, _CANDIDATE_COUNT)
    is_usable, arrays = np.ones(_CANDIDATE_COUNT, bool), {}
    for node in model.nodes:
        for name, index in node.elements:
            value = points.get_element((name, index))
            is_usable &= np.abs(value) < 60
            if node.distribution:
                arrays.setdefault(name, np.full((*model.shapes[name], _CANDIDATE_COUNT), np.nan))[
                    index
                ] = value
            if name in generator.constant_data:
                is_usable &= (
                    points.evaluate(node.statement.distribution.arguments[0], node.counters) > 0
                )
    if not is_usable.any():
        return None
    inits = {name: array[..., np.argmax(is_usable)] for name, array in arrays.items()}
    data = dict(generator.data)
    for name, fraction in generator.missing_fractions.items():
        shape = inits[name].shape
        is_missing = generator.rng.random((shape[0], 1) if name[0] == "Y" else shape) < fraction
        data[name] = np.where(is_missing, np.nan, generator.constant_data.get(name, inits[name]))
    for time, indicator in generator.censoring_indicators.items():
        data[time] = np.where(data[indicator] == 0, inits[time], np.nan)
    for name in inits.keys() & data.keys():
        inits[name] = np.where(np.isnan(data[name]), inits[name], np.nan)
    random_names = {node.elements[0][0] for node in model.nodes if node.is_random}
    inits = {name: x for name, x in inits.items() if name in random_names and not np.isnan(x).all()}
    return Case(text, data, inits) if inits else None
