"""The zeros trick and the ones trick: their constants, and whether one is a prior.

The zeros trick `0 ~ dpois(C - l)` and the ones trick `1 ~ dbern(exp(l) / C)` add l to the log
likelihood, less C or log C. That constant only keeps the parameter in range, so it is added back.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Floats
from jagslite.language import tree
from jagslite.library import find_distribution

_ROUND_NUMBER = 10  # a constant of a trick is a multiple of this, unlike one of a density
_MIN_TRICK_DIVISOR = 1000  # a smaller one may convert a percentage to a probability
_DENSITY_FUNCTIONS = {"log", "abs", "pow", "^"}


def find_trick_offset(graph: Graph, factor: Factor) -> float:
    """Return C for the zeros trick, log C for the ones trick, and otherwise 0."""
    name, statement = factor.distribution.spec.name, factor.relation.statement
    if not (isinstance(statement, tree.Stochastic) and _has_trick_values(factor)):
        return 0.0
    parameter = _resolve_reference(graph, statement.distribution.arguments[0])
    if name == "dpois":
        return max(_get_round_constant(graph, term) for term in _list_added_terms(parameter))
    if isinstance(parameter, tree.Call) and parameter.name == "/":
        divisor = _get_round_constant(graph, parameter.arguments[1])
        if divisor >= _MIN_TRICK_DIVISOR:
            return math.log(divisor)
    return 0.0


def is_possible_prior(graph: Graph, factor: Factor, variable_count: int, flat_count: int) -> bool:
    """Return whether `factor` is a trick whose formula has the form of a prior.

    It reads `variable_count` variables, of which `flat_count` have flat priors. A count of 0 or a
    success may be a real observation. It is a trick if it has a trick's constant, or if its formula
    has a function of a density and reads a flat prior's variable, but no covariates.
    """
    statement, name = factor.relation.statement, factor.distribution.spec.name
    if not isinstance(statement, tree.Stochastic) or factor.x.is_symbolic.any():
        return False
    if name != "dloglik" and not _has_trick_values(factor):
        return False
    formula = _survey_factor(graph, factor)
    if formula.reads_observed_nodes:
        return False
    if formula.data_arrays and not _has_only_hyperparameters(
        graph, factor, variable_count, flat_count
    ):
        return False
    has_density = any(
        call.name in _DENSITY_FUNCTIONS or _is_density_call(call) for call in formula.calls
    )
    is_declared = name == "dloglik" or find_trick_offset(graph, factor) > 0
    may_have_covariates = formula.data_arrays and not _is_density_of_variables(graph, formula)
    return is_declared or (has_density and flat_count > 0 and not may_have_covariates)


def may_read_observations(graph: Graph, factor: Factor, arrays_only: bool = False) -> bool:
    """Return whether the data that a trick reads, other than round constants, may be responses."""
    formula = _survey_factor(graph, factor)
    if _is_density_of_variables(graph, formula):
        return False
    values = formula.data_arrays if arrays_only else formula.data
    return any(
        x.size > 1 or ((x < _MIN_TRICK_DIVISOR) | (x % _ROUND_NUMBER != 0)).any() for x in values
    )


class _Formula(NamedTuple):
    """What some expressions read, directly or through computed variables."""

    calls: list[tree.Call]
    data: list[Floats]
    reads_observed_nodes: bool
    reads_unknown_nodes: bool

    @property
    def data_arrays(self) -> list[Floats]:
        return [x for x in self.data if x.size > 1]


def _has_only_hyperparameters(
    graph: Graph, factor: Factor, variable_count: int, flat_count: int
) -> bool:
    """Return whether the arrays of data that a trick reads are too few to be a sample.

    A prior has at most one node for each of its variables, and one hyperparameter of a kind for
    each variable or each component of a mixture. A likelihood has many observations of a variable.
    """
    formula = _survey_factor(graph, factor)
    if _is_density_of_variables(graph, formula):
        return len(factor) <= variable_count
    if any(
        not value.reads_unknown_nodes and value.data for value in _survey_values(graph, formula)
    ):
        return False
    max_length = max([flat_count, *(x.shape[-1] for x in formula.data_arrays if _are_weights(x))])
    return len(factor) <= flat_count and all(max(x.shape) <= max_length for x in formula.data)


def _is_density_of_variables(graph: Graph, formula: _Formula) -> bool:
    """Return whether `formula` has densities of unknown nodes, whose parameters are its arrays."""
    values = _survey_values(graph, formula)
    arguments = [x for call in _list_densities(formula) for x in call.arguments]
    parameters = {id(x) for x in _survey_formula(graph, arguments).data}
    return (
        any(x.reads_unknown_nodes for x in values)
        and not any(x.data for x in values)
        and all(id(x) in parameters or _are_weights(x) for x in formula.data_arrays)
    )


def _are_weights(x: Floats) -> bool:
    return bool((x > 0).all() and np.allclose(x.sum(axis=-1), 1))


def _survey_values(graph: Graph, formula: _Formula) -> list[_Formula]:
    """Return the values at which `formula` evaluates densities."""
    return [_survey_formula(graph, call.arguments[:1]) for call in _list_densities(formula)]


def _list_densities(formula: _Formula) -> list[tree.Call]:
    """Return the calls of density functions, and the interpolations of tables."""
    return [x for x in formula.calls if _is_density_call(x) or x.name == "interp.lin"]


def _is_density_call(call: tree.Call) -> bool:
    return call.name.startswith("logdensity.") or find_distribution(call.name) is not None


def _survey_factor(graph: Graph, factor: Factor) -> _Formula:
    statement = factor.relation.statement
    assert isinstance(statement, tree.Stochastic)
    return _survey_formula(graph, statement.distribution.arguments)


def _survey_formula(graph: Graph, expressions: Sequence[tree.Expression]) -> _Formula:
    formulas, names, calls = list(expressions), set(), []
    for formula in formulas:
        if isinstance(formula, tree.Call):
            calls.append(formula)
            formulas += formula.arguments
        elif isinstance(formula, tree.Reference) and formula.name not in names:
            names.add(formula.name)
            definitions = (r.statement for r in graph.relations if r.name == formula.name)
            formulas += [s.value for s in definitions if isinstance(s, tree.Deterministic)]
    arrays = [graph.arrays[name] for name in names & graph.arrays.keys()]
    has_data = [f.array.data is not None for f in graph.factors if f.array.name in names]
    data = [array.data for array in arrays if array.data is not None]
    return _Formula(calls, data, any(has_data), not all(has_data))


def _has_trick_values(factor: Factor) -> bool:
    """Return whether `factor` is a `dpois` whose data are all 0, or a `dbern` with all 1."""
    name = factor.distribution.spec.name
    if name not in ("dpois", "dbern") or factor.x.is_symbolic.any():
        return False
    values = decode_constants(factor.array.refs)
    return bool((values[~np.isnan(values)] == (name == "dbern")).all())


def _resolve_reference(graph: Graph, expression: tree.Expression) -> tree.Expression:
    """Return the formula that defines a computed variable, or else `expression`."""
    if isinstance(expression, tree.Reference):
        statements = [r.statement for r in graph.relations if r.name == expression.name]
        if len(statements) == 1 and isinstance(statements[0], tree.Deterministic):
            return statements[0].value
    return expression


def _list_added_terms(expression: tree.Expression) -> Iterator[tree.Expression]:
    if isinstance(expression, tree.Call) and expression.name == "+":
        for argument in expression.arguments:
            yield from _list_added_terms(argument)
    elif isinstance(expression, tree.Call) and expression.name == "-" and expression.arguments[1:]:
        yield from _list_added_terms(expression.arguments[0])
    else:
        yield expression


def _get_round_constant(graph: Graph, expression: tree.Expression) -> float:
    """Return the value of a round number or of a scalar that holds one, and otherwise 0."""
    value = expression.value if isinstance(expression, tree.Number) else 0.0
    if isinstance(expression, tree.Reference) and (array := graph.arrays.get(expression.name)):
        value = decode_constants(array.refs).item() if array.refs.size == 1 else 0.0
    return value if value > 0 and value % _ROUND_NUMBER == 0 else 0.0
