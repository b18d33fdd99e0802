"""Exporting strips, their encoding and shared constants, compared with programs without strips."""

import numpy as np
import pytest

from jagslite.codegen import link, strip_mining
from jagslite.codegen.program import Program, Registers, evaluate, evaluate_gradient
from jagslite.ir import functions
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate, unpack_vector
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.jit.random_streams import ChainContext
from jagslite.library import markov_recursion
from tests.ir.test_program import build_random_graph, create_inputs


def build_log_sum(emissions, transitions):
    """Return the forward recursion over two states, whose `emissions` are (state, t)."""
    length = emissions.shape[0] // 2
    indices = emissions.wrap_operand(np.zeros(length - 1))
    operands = (x.pack_vector() for x in (emissions, transitions, indices))
    width = markov_recursion.count_result_values(length, 2, 1)
    return unpack_vector(markov_recursion.filter_states.call_packed(*operands, width=width), 1)


def assert_program_matches(program, expected, x, values, input_indices):
    """Compare the outputs with the Expr `expected`, and the gradient with that of its first."""
    registers = Registers(program, ChainContext(values.copy(), 0))
    registers.run(registers.prologue)
    for routine in (registers.body, registers.differentiate):
        for point in (0.5 * values[input_indices], values[input_indices]):
            registers.inputs[:] = point
            registers.run(routine)
        np.testing.assert_allclose(registers.outputs, evaluate(expected, x, values), 1e-10, 1e-10)
    if program.linked.adjoint_offset:
        gradient = evaluate_gradient(expected[0], x, values)[input_indices]
        np.testing.assert_allclose(registers.gradient, gradient, 1e-9, 1e-9)


@pytest.mark.parametrize("seed", range(60))
def test_exporting_strips_preserve_outputs_and_gradient(seed, monkeypatch):
    """Other terms and outputs may read the exports or the recursion, and so may a second one."""
    rng = np.random.default_rng(seed)
    for name, value in [
        ("_MIN_STRIP_NODES", 10),
        ("_MIN_STRIP_TERMS", 30 if seed % 2 else 4),
        ("_MIN_EXPORTING_NODE_COUNT", 1),
        ("_MIN_NODES_PER_EXPORT", 1),
    ]:
        monkeypatch.setattr(strip_mining, name, value)
    monkeypatch.setattr(link, "_MIN_PREFETCHED_LENGTH", 0)
    if seed % 5 == 0:
        monkeypatch.setattr(link, "_MAX_INITIAL_CAPACITY", 16)
    x, values = create_inputs(seed, sizes=(200, 300))
    emissions = concatenate([build_random_graph(seed, x), functions.softplus(x * x[0])])
    first = build_log_sum(emissions, x[:4])
    second = build_log_sum(concatenate([functions.ilogit(x * first), emissions[::2]]), x[4:8])
    options = [second, functions.softplus(first * emissions[1]), functions.square(emissions[:3])]
    terms = Terms.from_expressions(x.dag, [first, *(e for e in options if rng.random() < 0.5)])
    others = [e for e in (first, second, emissions[5:9]) if rng.random() < 0.2]
    input_indices, row_count = np.arange(len(values))[:: 1 + seed % 3 // 2], 1 + (seed % 4 == 0)
    row, inputs = rng.integers(row_count, size=len(terms)), x.refs[input_indices]
    remainder, parts = strip_mining.split_into_strips(terms, inputs, row, row_count)
    assert parts.export_strip.max() >= 4
    program = Program(concatenate([remainder, *others]), inputs, row_count == 1, parts=parts)
    expected = concatenate([terms.build_sum(row, row_count), *others])
    assert_program_matches(program, expected, x, values, input_indices)


def build_crossed_regression(row_count):
    """Return the variables and terms of a regression with an intercept and indexed effects."""
    dag, rng = ExpressionGraph(), np.random.default_rng(0)
    x = Expr(dag, dag.add_variables(43))
    design = np.c_[np.ones(row_count), rng.normal(size=(row_count, 2))]
    eta = x[None, :3].dot(design) + x[3 + rng.integers(40, size=row_count)]
    losses = [functions.softplus(eta + 2.0), functions.square(eta - rng.normal(size=row_count))]
    return x, Terms.from_expressions(dag, [-(losses[0] * losses[1])])


@pytest.mark.parametrize("min_prefetched_length", [0, 10**9])
def test_encoded_strips_preserve_sum_and_gradient(min_prefetched_length, monkeypatch):
    monkeypatch.setattr(link, "_MIN_PREFETCHED_LENGTH", min_prefetched_length)
    x, terms = build_crossed_regression(6000)
    remainder, parts = strip_mining.split_into_strips(terms, x.refs)
    program = Program(remainder, x.refs, gradient=True, parts=parts)
    values = np.random.default_rng(1).normal(size=43)
    assert_program_matches(program, terms.build_sum(), x, values, np.arange(43))


def test_equal_columns_share_their_registers():
    dag, rng = ExpressionGraph(), np.random.default_rng(0)
    x, columns = Expr(dag, dag.add_variables(4)), rng.normal(size=(3, 500))
    columns[2, :-1] = columns[0, :-1]  # only its last element differs
    design, values = columns[[0, 1, 1, 2]].T, rng.normal(size=4)
    eta = x[None].dot(design)
    assert 3 * 500 <= len(Program(eta, x.refs).linked.constants) < 4 * 500
    np.testing.assert_allclose(evaluate(eta, x, values), design @ values, atol=1e-12)


def test_strips_of_one_item_for_many_persons_shorten_the_bytecode(monkeypatch):
    """Each person and each item has many uses, and each response has a short inner loop."""
    dag, rng = ExpressionGraph(), np.random.default_rng(0)
    x, values = Expr(dag, dag.add_variables(400 + 48)), rng.normal(size=400 + 48)
    weights = functions.exp(functions.ilogit(x[:400, None, None] - x[400:].reshape(12, 4)))
    terms = Terms.from_expressions(dag, [functions.softplus(weights.sum())])

    def build_program():
        remainder, parts = strip_mining.split_into_strips(terms, x.refs)
        return Program(remainder, x.refs, gradient=True, parts=parts)

    program = build_program()
    assert_program_matches(program, terms.build_sum(), x, values, np.arange(len(values)))
    monkeypatch.setattr(strip_mining, "_MIN_CLASS_SIZE", np.inf)
    assert 2 * len(program.linked.differentiate) < len(build_program().linked.differentiate)
