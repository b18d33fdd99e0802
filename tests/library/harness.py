"""An expression graph for testing specifications, with numbers as inputs and outputs."""

import numpy as np

from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.refs import encode_constants
from jagslite.library import Distribution, find_distribution, find_function, registry


class GraphHarness:
    def __init__(self):
        self.dag = ExpressionGraph()
        self.values = np.zeros(0)

    def make_batch(self, values):
        """Return constants whose first axis is the batch."""
        return Expr(self.dag, encode_constants(np.array(values, float)))

    def make_constant(self, value):
        """Return a constant for a batch of one. Expressions and None are returned unchanged."""
        return value if value is None or isinstance(value, Expr) else self.make_batch([value])

    def make_variable(self, value, **bounds):
        """Return variables for a batch of one, which are evaluated at `value`."""
        value = np.array([value], float)
        self.values = np.append(self.values, value)
        return Expr(self.dag, self.dag.add_variables(value.size, **bounds).reshape(value.shape))

    def make_symmetric_variable(self, value):
        x = self.make_variable(value)
        return x.rearrange(lambda refs: np.minimum(refs, refs.swapaxes(1, 2)))

    def make_distribution(self, name, parameters, lower=None, upper=None):
        arguments = [self.make_constant(parameter) for parameter in parameters]
        return Distribution(
            find_distribution(name),
            arguments,
            self.make_constant(lower),
            self.make_constant(upper),
            self.dag,
        )

    def build_call(self, name, *arguments):
        return find_function(name).build(*map(self.make_constant, arguments))

    def evaluate(self, x, values=None):
        variables = Expr(self.dag, self.dag.variables)
        return evaluate(x, variables, self.values if values is None else values)

    def assert_gradient_matches(self, x, tolerance=2e-6):
        """Assert that the gradient of a weighted sum of `x` matches central differences."""
        flat = x.reshape(1, -1)
        total = flat.dot(np.cos(np.arange(flat.shape[1])))[0]
        actual = evaluate_gradient(total, Expr(self.dag, self.dag.variables), self.values)
        steps = 1e-6 * np.eye(len(self.values))
        expected = [
            (self.evaluate(total, self.values + h) - self.evaluate(total, self.values - h)) / 2e-6
            for h in steps
        ]
        assert np.isfinite(expected).all() and np.any(expected)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def isolate_registry(monkeypatch):
    """Discard the user definitions of a test when it ends."""
    for name in ("_functions", "_distributions", "USER_FUNCTION_NAMES", "USER_DISTRIBUTION_NAMES"):
        monkeypatch.setattr(registry, name, getattr(registry, name).copy())


def call_function(name, *arguments):
    harness = GraphHarness()
    return harness.evaluate(harness.build_call(name, *arguments))[0]


def has_zero_density(log_density):
    return not (np.asarray(log_density) > -np.inf).any()
