"""A reference evaluator that reads a model element by element, at many points at once."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import special

from jagslite.language import parse_text, tree
from tests.random_models import distributions

OBSERVABLE = ("dinterval", "dround", "dsum", "sum")


@dataclass(eq=False)
class Node:
    """One iteration of a relation. An element is a name and its indices from 0."""

    statement: tree.Relation
    counters: dict
    shape: tuple
    elements: list

    @property
    def distribution(self):
        stochastic = isinstance(self.statement, tree.Stochastic)
        return self.statement.distribution.name if stochastic else None

    @property
    def is_random(self):
        return self.distribution not in (None, *OBSERVABLE)


class UnrolledModel:
    def __init__(self, text, data):
        self.data = {name: np.atleast_1d(np.asarray(x, float)) for name, x in data.items()}
        self.shapes = {name: x.shape for name, x in self.data.items()}
        self.nodes, self.node_by_element = [], {}
        self._unroll(parse_text(text).model, {}, Points(self, {}))

    def _unroll(self, statements, counters, constants):
        for statement in statements:
            if isinstance(statement, tree.Loop):
                for value in constants.evaluate(statement.values, counters).ravel():
                    self._unroll(statement.body, {**counters, statement.counter: value}, constants)
                continue
            name = statement.target.name
            axes = [
                constants.evaluate(index, counters).ravel().astype(int) - 1
                for index in statement.target.indices or ()
            ] or [np.zeros(1, int)]
            elements = [(name, index) for index in itertools.product(*map(list, axes))]
            node = Node(statement, counters, tuple(len(a) for a in axes if len(a) > 1), elements)
            self.nodes.append(node)
            self.node_by_element.update(dict.fromkeys(elements, node))
            extents = [axis.max() + 1 for axis in axes]
            self.shapes[name] = tuple(np.maximum(self.shapes.get(name, 0), extents).tolist())

    def get_datum(self, element):
        name, index = element
        return self.data[name][index] if name in self.data else np.nan

    def has_data(self, node):
        return not any(np.isnan(self.get_datum(element)) for element in node.elements)


class Points:
    """Every node's value at `count` points: the data, else what is `given`, else a prior draw."""

    def __init__(self, model, given, rng=None, count=1):
        self.model, self._values, self._rng, self._count = model, dict(given), rng, count
        self._totals = {}
        # Prior draws never match an observed sum, so its last term is solved for.
        for node in model.nodes:
            if node.distribution in ("dsum", "sum") and model.has_data(node):
                self._totals[self._find_argument_element(node, -1)] = node

    def _find_argument_element(self, node, position):
        """Return the element that argument `position` of `node` refers to, or None."""
        argument = node.statement.distribution.arguments[position]
        if isinstance(argument, tree.Reference):
            axes = self._evaluate_axes(argument, node.counters)
            if all(axis.size == 1 for axis in axes):
                return argument.name, tuple(int(axis.item()) - 1 for axis in axes)
        return None

    def _evaluate_axes(self, reference, counters):
        extents = self.model.shapes[reference.name]
        return [
            np.arange(1.0, extent + 1)[:, None] if index is None else self.evaluate(index, counters)
            for index, extent in zip(
                reference.indices or [None] * len(extents), extents, strict=True
            )
        ]

    def evaluate(self, expression, counters):
        if isinstance(expression, tree.Number):
            return np.array([expression.value])
        if isinstance(expression, tree.Call):
            arguments = [self.evaluate(argument, counters) for argument in expression.arguments]
            return np.asarray(distributions.FUNCTIONS[expression.name](*arguments), float)
        if expression.name in counters:
            return np.array([counters[expression.name]])
        return self._evaluate_subset(expression.name, (), self._evaluate_axes(expression, counters))

    def _evaluate_subset(self, name, index, axes):
        if not axes:
            return self.get_element((name, index))
        is_random = axes[0].shape[-1] > 1
        indices = range(self.model.shapes[name][len(index)]) if is_random else axes[0].ravel() - 1
        parts = [self._evaluate_subset(name, (*index, int(k)), axes[1:]) for k in indices]
        if len(parts) == 1 and not is_random:
            return parts[0]
        stacked = np.stack(np.broadcast_arrays(*parts))
        return distributions.select_option(stacked, axes[0]) if is_random else stacked

    def get_element(self, element):
        if element not in self._values:
            node, datum = self.model.node_by_element.get(element), self.model.get_datum(element)
            if node is None or not np.isnan(datum):
                self._values[element] = np.array([datum])
            else:
                values = self._generate_values(node)
                self._values.update(
                    zip(node.elements, values.reshape(-1, values.shape[-1]), strict=True)
                )
        return self._values[element]

    def _generate_values(self, node):
        if node.distribution is None:
            return self.evaluate(node.statement.value, node.counters)
        if not node.is_random:
            return self.evaluate(node.statement.distribution, node.counters)
        if total := self._totals.get(node.elements[0]):
            others = [
                self.evaluate(a, total.counters)
                for a in total.statement.distribution.arguments[:-1]
            ]
            return self.get_node_values(total) - distributions.FUNCTIONS["sum"](*others)
        return self._build_distribution(node)[0].draw_values(self._rng, self._count)

    def get_node_values(self, node):
        parts = np.broadcast_arrays(*map(self.get_element, node.elements))
        return np.stack(parts).reshape(*node.shape, -1)

    def _build_distribution(self, node):
        """Return the distribution and, where `I(,)` means censoring, the bounds."""
        call, bounds = node.statement.distribution, node.statement.bounds
        parameters = [self.evaluate(argument, node.counters) for argument in call.arguments]
        if call.name in distributions.NONSCALAR:
            return distributions.NONSCALAR[call.name](*parameters), None
        if bounds is None:
            return distributions.ScalarDistribution(call.name, parameters), None
        lower, upper = (
            bound and self.evaluate(bound, node.counters) for bound in (bounds.lower, bounds.upper)
        )
        if bounds.kind == "I" and any(p.size > 1 for p in parameters):
            interval = -np.inf if lower is None else lower, np.inf if upper is None else upper
            return distributions.ScalarDistribution(call.name, parameters), interval
        return distributions.ScalarDistribution(call.name, parameters, lower, upper), None

    def _compute_log_density(self, node):
        if node.is_random:
            return self._build_distribution(node)[0].compute_log_density(self.get_node_values(node))
        value = self.evaluate(node.statement.distribution, node.counters)
        return np.log(np.abs(value - self.get_node_values(node)) < 1e-8)

    def _find_censored_nodes(self):
        """Return each censored node's bounds, and the `dinterval` node that sets them, if any."""
        censored = {}
        for node in self.model.nodes:
            if (
                node.is_random
                and node.statement.bounds
                and (bounds := self._build_distribution(node)[1])
            ):
                censored[node] = bounds, None
            elif node.distribution == "dinterval" and self.model.has_data(node):
                time = self.model.node_by_element.get(self._find_argument_element(node, 0))
                if (
                    time
                    and time.distribution in distributions.SCALAR
                    and not self.model.has_data(time)
                ):
                    cuts = self.evaluate(node.statement.distribution.arguments[1], node.counters)
                    cut_points = distributions.FUNCTIONS["c"](
                        np.array([-np.inf]), cuts, np.array([np.inf])
                    )
                    lower, upper = cut_points[int(self.get_node_values(node)[0]) :][:2]
                    lower = (
                        np.floor(lower) + 1
                        if self._build_distribution(time)[0].is_discrete
                        else lower
                    )
                    censored.setdefault(time, ((lower, upper), node))
        return censored

    def _compute_log_indicator(self, node, bounds):
        return np.log(
            (bounds[0] <= self.get_node_values(node)) & (self.get_node_values(node) <= bounds[1])
        )

    def _sum_terms(self, terms):
        total = sum(terms, np.zeros(self._count))
        return np.where(np.isnan(total), -np.inf, total)

    def compute_log_joint(self, excluded, integrated):
        """Return the log density without `excluded`, with the censored `integrated` out."""
        censoring, terms = self._find_censored_nodes(), []
        skipped = {*excluded, *(censoring[node][1] for node in integrated)}
        for node in self.model.nodes:
            if node in integrated:
                terms.append(
                    self._build_distribution(node)[0].compute_log_mass(*censoring[node][0])
                )
            elif node not in skipped and (node.is_random or self.model.has_data(node)):
                terms.append(self._compute_log_density(node))
                if node in censoring:
                    terms.append(self._compute_log_indicator(node, censoring[node][0]))
        return self._sum_terms(terms)

    def condition_on_data(self):
        """Turn prior draws into weighted posterior draws by sequential importance resampling.

        Nodes are drawn when a likelihood term first reads them. Returns the normalised weights and
        the index of each draw's first ancestor, or None if every weight is 0.
        """
        log_weights, ancestors = np.zeros(self._count), np.arange(self._count)
        for node in self.model.nodes:
            terms = []
            if self.model.has_data(node) or node.elements[0] in self._totals:
                terms.append(self._compute_log_density(node))
            if (
                node.is_random
                and node.statement.bounds
                and (bounds := self._build_distribution(node)[1])
            ):
                terms.append(self._compute_log_indicator(node, bounds))
            log_weights = log_weights + self._sum_terms(terms)
            if not np.isfinite(log_weights.max()):
                return None
            weights = special.softmax(log_weights)
            if weights @ weights > 2 / self._count:
                selected = self._rng.choice(self._count, self._count, p=weights)
                log_weights, ancestors = np.zeros(self._count), ancestors[selected]
                for element, values in self._values.items():
                    self._values[element] = values[selected] if len(values) > 1 else values
        return special.softmax(log_weights), ancestors

    def compute_deviance(self):
        has_data = self.model.has_data
        terms = [
            self._compute_log_density(n) for n in self.model.nodes if n.is_random and has_data(n)
        ]
        for node, (bounds, _) in self._find_censored_nodes().items():
            if not has_data(node):
                terms.append(self._build_distribution(node)[0].compute_log_mass(*bounds))
        return -2 * self._sum_terms(terms)
