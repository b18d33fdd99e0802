"""Random expressions of each kind of value, which declare the nodes that they need.

With `row`, an expression may use the counter `i`, which runs over the rows of the data. Every
expression is valid wherever the prior has mass, and priors are tight enough to draw from.
"""

import itertools
from collections import defaultdict

import numpy as np

SIZES = (1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7, 8, 9) * 4 + (13, 24, 50, 50, 300)


class ExpressionGenerator:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.row_count = self.choose_option(*SIZES)
        self.lines, self.data = [], {}
        self._expressions = defaultdict(list)
        self._name_counter = itertools.count(1)
        self._node_budget = self.choose_option(2, 3, 4, 5, 6, 8)
        self._depth = 0

    def choose_option(self, *options):
        """Return one of `options` at random, or its result if it is a function."""
        option = options[self.rng.integers(len(options))]
        return option() if callable(option) else option

    def draw_boolean(self, p):
        return self.rng.random() < p

    def draw_number(self, low, high):
        value = round(self.rng.uniform(low, high), 1) + 0.0
        return f"({value:g})" if value < 0 else f"{value:g}"

    def create_name(self, prefix):
        return f"{prefix}{next(self._name_counter)}"

    def add_data(self, prefix, values):
        name = self.create_name(prefix)
        self.data[name] = np.asarray(values, float)
        return name

    def add_column(self, *values):
        return self.add_data("x", self.rng.choice(values, self.row_count)) + "[i]"

    def declare_node(self, prefix, right_side, row=False, length=None):
        """Declare a scalar, a node for each row, or `length` nodes; return a reference."""
        name = self.create_name(prefix)
        if length:
            self.lines.append(f"for (j in 1:{length}) {{ {name}[j] {right_side} }}")
            return name
        self.lines.append(
            f"for (i in 1:{self.row_count}) {{ {name}[i] {right_side} }}"
            if row
            else f"{name} {right_side}"
        )
        return f"{name}[i]" if row else name

    def _build_expression(self, kind, row, constant, build_prior, formulas, row_formulas=()):
        existing = self._expressions[kind, False] + self._expressions[kind, True] * row
        if existing and self.draw_boolean(0.3 if self._node_budget > 0 else 0.6):
            return self.choose_option(*existing)
        if self._depth > 3 or self.draw_boolean(
            0.12 * self._depth if self._node_budget > 0 else 0.6
        ):
            return constant()
        self._depth += 1
        if self._node_budget > 0 and self.draw_boolean(0.3 if row else 0.7):
            self._node_budget -= 1
            row = row and self.draw_boolean(0.6 if kind in ("binary", "count", 2, 3) else 0.2)
            expression = self.declare_node("a", "~ " + build_prior(row), row)
        else:
            expression = f"({self.choose_option(*formulas, *row_formulas * row)})"
            if self.draw_boolean(0.3):
                expression = self.declare_node("d", "<- " + expression, row)
        self._depth -= 1
        self._expressions[kind, row].append(expression)
        return expression

    def _build_parameter(self, build, row, low, high):
        return build(row) if self.draw_boolean(0.35) else self.draw_number(low, high)

    def _build_indexed_node(self, build_prior):
        """Return an element of a vector of nodes, indexed by the data or by another node."""
        self._node_budget -= 1
        size = self.choose_option(2, 2, 3)
        if self.draw_boolean(0.5):
            size = self.choose_option(2, 3, 4, max(self.row_count // 3, 2))
            index = self.add_column(*range(1, size + 1))
        else:
            index = self.build_category(True, size)
        name = self.declare_node("v", "~ " + build_prior(False), length=size)
        if build_prior == self.build_real_prior and size < 4 and self.draw_boolean(0.2):
            self.lines.append(f"{name}s[1:{size}] <- sort({name})")
            name += "s"
        return f"{name}[{index}]"

    def build_truncation(self, row):
        """Return a `T(,)` for a real node, which always encloses some of its mass."""
        return self.choose_option(
            lambda: f" T({self.draw_number(-1, 0.5)},)",
            lambda: f" T(,{self.draw_number(-0.5, 1)})",
            lambda: f" T({self.draw_number(-1.5, -0.1)},{self.draw_number(0.1, 2)})",
            lambda: f" T({self.build_probability(row)},)",
            lambda: f" T(-{self.build_positive(row)},{self.build_probability(row)})",
        )

    def build_real_prior(self, row):
        mean = lambda: self._build_parameter(self.build_real, row, -1, 1)  # noqa: E731
        precision = lambda: self._build_parameter(self.build_positive, row, 0.8, 3)  # noqa: E731
        return self.choose_option(
            *[lambda: f"dnorm({mean()}, {precision()})"] * 6,
            lambda: f"dnorm({mean()}, {self.draw_number(0.5, 1)}){self.build_truncation(row)}",
            lambda: f"dt({mean()}, {precision()}, 7)",
            lambda: f"{self.choose_option('dlogis', 'ddexp')}({mean()}, 1 + {precision()})",
            lambda: f"dunif(-{precision()}, {precision()})",
        )

    def build_positive_prior(self, row):
        rate = lambda: self._build_parameter(self.build_positive, row, 1, 4)  # noqa: E731
        return self.choose_option(
            *[lambda: f"dgamma({self.draw_number(2, 5)}, {rate()})"] * 4,
            lambda: f"dgamma(1 + {rate()}, 2)",
            lambda: f"dgamma(3, {rate()})" + self.choose_option(" T(0.5,)", " T(,2)", " T(0.3,3)"),
            lambda: f"dexp({rate()})" + self.choose_option("", " T(0.3,)"),
            lambda: f"dunif({self.choose_option(0, 0.3)}, 0.5 + {rate()})",
            lambda: f"dlnorm(0.3 * {self.build_real(row)}, 4)",
            lambda: f"dnorm(1, {rate()})" + self.choose_option(" T(0,)", " T(0.2,3)"),
            lambda: self.choose_option(
                "dchisqr(4)", "dweib(2, 0.7)", "dpar(5, 0.6)", "dnorm(1, 2) I(0.1,)"
            ),
        )

    def build_probability_prior(self, row):
        shape = lambda: "1 + " + self._build_parameter(self.build_positive, row, 0, 2)  # noqa: E731
        return self.choose_option(
            *[lambda: f"dbeta({shape()}, {shape()})"] * 2,
            *["dunif(0, 1)", "dbeta(1, 1)", "dunif(0.2, 0.9)", "dbeta(2, 2) T(0.3,)"],
            lambda: f"dunif(0, 0.5 + 0.5 * {self.build_probability(row)})",
        )

    def build_real(self, row):
        real, positive = lambda: self.build_real(row), lambda: self.build_positive(row)
        covariate = lambda: self.choose_option(  # noqa: E731
            lambda: self.add_column(*np.round(np.linspace(-1.5, 1.5, 31), 1)),
            lambda: self.add_column(0, 1),
        )
        formulas = (
            *[lambda: f"{real()} {self.choose_option('+', '-')} {real()}"] * 3,
            lambda: f"{self.draw_number(-1.5, 1.5)} * {real()}",
            lambda: (
                f"{real()} * {self.choose_option(real, positive, lambda: self.build_binary(row))}"
            ),
            lambda: f"{real()} / (1 + {positive()})",
            lambda: f"ifelse({self.build_binary(row)}, {real()}, {real()})",
            lambda: f"{self.choose_option('log', 'sqrt')}({positive()})",
            lambda: f"{self.choose_option('abs', 'cos', '-')}({real()})",
            lambda: f"{self.choose_option('max', 'min')}({real()}, {real()})",
            lambda: (
                f"0.3 * {self.choose_option(lambda: self.build_count(row), lambda: real() + '^2')}"
            ),
        )
        by_row = (
            *[lambda: f"{real()} + {self.build_real(False)} * {covariate()}"] * 5,
            *[lambda: f"{real()} + {self._build_indexed_node(self.build_real_prior)}"] * 3,
            *[
                lambda: self._build_indexed_node(self.build_real_prior),
                self._build_linear_predictor,
                self._build_series,
            ]
            * 2,
            self._build_random_effect,
            self._build_random_effect,
            self._build_table,
        )
        return self._build_expression(
            "real", row, lambda: self.draw_number(-1, 1), self.build_real_prior, formulas, by_row
        )

    def _build_random_effect(self):
        self._node_budget -= 2
        size = self.choose_option(2, 3, self.row_count + 1)
        precision = self.choose_option(
            lambda: self.declare_node("a", "~ dgamma(3, 2)"),
            lambda: f"pow({self.declare_node('a', '~ dunif(0, 1.5)')}, -2)",
        )
        name = self.declare_node(
            "v", f"~ dnorm({self.build_real(False)}, {precision})", length=size
        )
        return f"{name}[{self.add_column(*range(1, size + 1))}]"

    def _build_linear_predictor(self):
        self._node_budget -= 1
        size = self.choose_option(2, 2, 3, 3, 7, 9)
        values = self.rng.choice([0, 0, 1, -0.5, 0.3, 0.8], (self.row_count, size)) / np.sqrt(size)
        design, kind = self.add_data("X", values), self.rng.integers(4)
        if kind == 0:
            name, precision = self.create_name("v"), self.build_precision_matrix(size)
            self.lines.append(
                f"{name}[1:{size}] ~ dmnorm({self.add_data('m', np.zeros(size))}, {precision})"
            )
        else:
            name = self.declare_node("v", "~ " + self.build_real_prior(False), length=size)
        if kind == 1:
            indicators = self.declare_node(
                "g", f"~ dbern({self.build_probability(False)})", length=size
            )
            name = self.declare_node("d", f"<- {indicators}[j] * {name}[j]", length=size)
        if self.row_count > 1 and self.draw_boolean(0.3):
            product = self.create_name("d")
            self.lines.append(f"{product}[1:{self.row_count}] <- {design} %*% {name}")
            return f"{product}[i]"
        return f"inprod({design}[i,], {name}[])"

    def build_precision_matrix(self, size):
        fixed = self.add_data("R", np.eye(size) + 0.3)
        if size > 3 or self.draw_boolean(0.3):
            return self.choose_option(fixed, lambda: f"{self.build_positive(False)} * {fixed}")
        name = self.create_name("W")
        self.lines.append(f"{name}[1:{size},1:{size}] ~ dwish({fixed}, {size + 3})")
        return self.choose_option(name, name, f"0.5 * {name}", f"inverse({name})")

    def _build_recurrence(self, first, later_relation):
        """Declare a recurrence. In `later_relation`, `@` is the previous or the next row."""
        self._node_budget -= 1
        name, row_count = self.create_name("s"), self.row_count
        start, rows, step = (
            (1, f"2:{row_count}", "-")
            if self.draw_boolean(0.8) or row_count > 24
            else (row_count, f"1:{row_count - 1}", "+")
        )
        self.lines.append(f"{name}[{start}] {first}")
        self.lines.append(
            f"for (i in {rows}) {{ {name}[i] {later_relation.replace('@', f'{name}[i{step}1]')} }}"
        )
        return f"{name}[i]"

    def _build_series(self):
        mean = f"{self.build_probability(False)} * {self.choose_option('@', '@', '@', 'cos(@)')}"
        later_relation = self.choose_option(
            lambda: f"~ dnorm({mean}, 1 + {self.build_positive(False)})",
            lambda: f"<- 0.8 * {mean} + 0.5 * {self.build_real(True)}",
        )
        return self._build_recurrence(
            self.choose_option("~ dnorm(0, 1)", lambda: f"<- {self.build_real(False)}"),
            later_relation,
        )

    def _build_table(self):
        """Return a matrix element with two indices, either of which may be random."""
        self._node_budget -= 1
        name, build_prior = self.create_name("M"), self.build_real_prior(False)
        self.lines.append(f"for (j in 1:2) {{ for (k in 1:3) {{ {name}[j,k] ~ {build_prior} }} }}")
        return f"{name}[{self.build_category(True, 2)}, {self.build_category(True, 3)}]"

    def build_positive(self, row):
        positive = lambda: self.build_positive(row)  # noqa: E731
        formulas = (
            *[lambda: f"exp(0.5 * {self.build_real(row)})"] * 2,
            *[lambda: f"{self.draw_number(0.5, 2)} * {positive()}"] * 2,
            lambda: f"{positive()} {self.choose_option('*', '+', '/')} {positive()}",
            lambda: f"pow(0.3 + {positive()}, {self.choose_option(-2, -1, 0.5, 1.5)})",
            lambda: f"0.2 + {self.build_nonnegative(row)}",
            lambda: f"ifelse({self.build_binary(row)}, {positive()}, {positive()})",
        )
        by_row = (
            *[lambda: f"{positive()} * {self.add_column(0.5, 1, 1, 2)}"] * 2,
            *[lambda: self._build_indexed_node(self.build_positive_prior)] * 3,
        )
        constant = lambda: self.draw_number(0.5, 2.5)  # noqa: E731
        return self._build_expression(
            "positive", row, constant, self.build_positive_prior, formulas, by_row
        )

    def build_nonnegative(self, row):
        """Return a nonnegative expression that is often exactly 0."""
        return self.choose_option(
            *[lambda: self.build_positive(row)] * 2,
            lambda: f"({self.build_binary(row)} * {self.build_positive(row)})",
            lambda: f"({self.build_count(row)} * {self.build_probability(row)})",
            lambda: f"max(0, {self.build_real(row)})",
        )

    def build_probability(self, row):
        p, z, real = (
            lambda f=f: f(row) for f in (self.build_probability, self.build_binary, self.build_real)
        )
        formulas = (
            *[lambda: f"ilogit({real()})", lambda: f"{z()} * {p()}"] * 3,
            lambda: f"{self.choose_option('phi', 'icloglog')}(0.5 * {real()})",
            lambda: self.choose_option(
                "1 / (1 + exp(-@))", "exp(@) / (1 + exp(@))", "1 / (2 + exp(@))"
            ).replace("@", real()),
            lambda: self.choose_option(lambda: f"1 - {p()}", lambda: f"{p()} * {p()}"),
            lambda: f"@ * {p()} + (1 - @) * {p()}".replace("@", z()),
            lambda: f"ifelse({z()}, {p()}, {self.choose_option(0, 1, p)})",
            lambda: f"1 - pow(1 - {p()}, {self.build_count(row)})",
            lambda: self.choose_option("exp(-@)", "min(1, @)", "@ / (1 + @)").replace(
                "@", self.build_nonnegative(row)
            ),
        )
        by_row = (
            *[lambda: self._build_indexed_node(self.build_probability_prior)] * 3,
            lambda: self.choose_option(
                lambda: f"{self.add_column(0, 1, 1)} * {p()}", lambda: self.add_column(0, 0.4, 1)
            ),
            lambda: (
                f"{self.add_data('x', self.rng.permutation([0, 0.6, 1]))}"
                f"[{self.build_category(True, 3)}]"
            ),
        )
        constant = lambda: self.draw_number(0.15, 0.85)  # noqa: E731
        return self._build_expression(
            "probability", row, constant, self.build_probability_prior, formulas, by_row
        )

    def build_binary(self, row):
        z = lambda: self.build_binary(row)  # noqa: E731
        formulas = (
            lambda: f"step({self.build_real(row)} - 0.123)",
            lambda: f"equals({self.build_category(row, 3)}, 2)",
            lambda: f"{self.build_count(row)} > 1",
            lambda: f"{z()} {self.choose_option('*', '&&', '||', '==')} {z()}",
            lambda: f"1 - {z()}",
        )
        survival = lambda: self._build_recurrence(  # noqa: E731
            self.choose_option("<- 1", "~ dbern(0.7)"),
            (
                "~ dbern(@ * "
                f"{self.build_probability(True)}{self.choose_option('', ' + (1 - @) * 0.3')})"
            ),
        )
        change = lambda: f"step(i - {self.build_category(False, 3)})"  # noqa: E731
        build_prior = lambda row: f"dbern({self.build_probability(row)})"  # noqa: E731
        constant = lambda: self.add_column(0, 1, 1) if row else "1"  # noqa: E731
        return self._build_expression(
            "binary", row, constant, build_prior, formulas, (survival,) * 4 + (change,)
        )

    def build_count(self, row):
        def build_prior(row):
            return self.choose_option(
                *[lambda: f"dpois({self.choose_option(1, 2, 4)} * {self.build_nonnegative(row)})"]
                * 3,
                lambda: (
                    f"dpois(1 + {self.build_positive(row)})"
                    + self.choose_option(" T(1,)", " T(,5)", " T(1,15)")
                ),
                lambda: (
                    f"dbin({self.build_probability(row)}, "
                    f"{self.choose_option(2, 5, 14, lambda: self.build_count(row))})"
                ),
                lambda: f"dnegbin(0.4 + 0.5 * {self.build_probability(row)}, 2)",
            )

        formulas = (
            lambda: (
                f"{self.build_count(row)} + {self.choose_option(1, lambda: self.build_count(row))}"
            ),
            lambda: f"{self.build_count(row)} * {self.build_binary(row)}",
            lambda: (
                f"{self.choose_option('round', 'trunc')}(0.01 + min({self.build_positive(row)}, 4))"
            ),
        )

        def build_thinned():
            return self._build_recurrence(
                "~ dpois(4)", f"~ dbin({self.build_probability(True)}, @)"
            )

        constant = lambda: self.add_column(0, 1, 3, 6) if row else self.choose_option("2", "4")  # noqa: E731
        return self._build_expression(
            "count", row, constant, build_prior, formulas, (build_thinned,)
        )

    def _build_concentrations(self, size):
        values = self.rng.choice([1, 1, 2, 3.5], size)
        values[self.rng.integers(size)] *= self.draw_boolean(0.7)
        name = self.add_data("x", values)
        return f"(1 + {self.build_positive(False)}) * {name}" if self.draw_boolean(0.15) else name

    def build_weights(self, row, size):
        def build_simplex():
            name = self.create_name("p")
            self.lines.append(f"{name}[1:{size}] ~ ddirch({self._build_concentrations(size)})")
            self._expressions["weights", size].append(name)
            return name

        def build_list():
            entries = [
                self.build_positive(row),
                *(self.build_nonnegative(row) for _ in range(size - 1)),
            ]
            return f"c({', '.join(self.rng.permutation(entries))})"

        def build_complements():
            return (
                self.choose_option("c(@, 1 - @)", "c(1 - @, @)")
                if size == 2
                else "c(@ * @, 2 * @ * (1 - @), (1 - @)^2)"
            )

        return self.choose_option(
            *self._expressions["weights", size],
            build_simplex,
            build_simplex,
            build_list,
            lambda: build_complements().replace("@", self.build_probability(row)),
            lambda: self.add_data(
                "x", self.rng.permutation([self.choose_option(0, 1, 1), 2, 1][:size])
            ),
            lambda: f"{self._build_transition_matrix(size)}[{self.build_category(row, size)},]",
        )

    def _build_transition_matrix(self, size):
        self._node_budget -= 1
        name = self.create_name("P")
        for k in range(1, size + 1):
            right_side = self.choose_option(
                *[lambda: f"~ ddirch({self._build_concentrations(size)})"] * 2,
                lambda k=k: f"<- {self.add_data('x', np.eye(size)[k - 1])}",
                lambda: f"<- c(@, {'0, ' * (size - 2)}1 - @)".replace(
                    "@", self.build_probability(False)
                ),
            )
            self.lines.append(f"{name}[{k},1:{size}] {right_side}")
        return name

    def build_category(self, row, size):
        formulas = (
            lambda: f"{self.build_binary(row)} + 1",
            lambda: f"{size} - {self.build_binary(row)}",
            lambda: f"min({self.build_count(row)} + 1, {size})",
            lambda: (
                f"{self.add_data('x', self.rng.integers(1, size + 1, 3))}"
                f"[{self.build_category(row, 3)}]"
            ),
        )
        chain = lambda: self._build_recurrence(  # noqa: E731
            f"~ dcat({self.build_weights(False, size)})",
            f"~ dcat({self._build_transition_matrix(size)}[@,])",
        )
        build_prior = lambda row: f"dcat({self.build_weights(row, size)})"  # noqa: E731
        constant = lambda: self.add_column(*range(1, size + 1)) if row else str(size)  # noqa: E731
        return self._build_expression(size, row, constant, build_prior, formulas, (chain,) * 3)
