"""Programs for random expression graphs, compared with the same formulas in NumPy."""

import ctypes

import numpy as np
import pytest
from scipy import special

from jagslite.codegen import batch_interpreter, link, strip_mining
from jagslite.codegen.program import Program, Registers, evaluate, evaluate_gradient
from jagslite.ir import functions, operation
from jagslite.ir.algebra import Terms, build_single_ref_rows, collect_linear_form
from jagslite.ir.expr import Expr, primitive, reciprocal
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.jit.random_streams import ChainContext

SEEDS = range(60)
# Pairs of an Expr function and its NumPy equivalent. None overflows on moderate values.
UNARY = [
    (lambda x: functions.exp(-functions.square(x)), lambda x: np.exp(-(x**2))),
    (functions.ilogit, special.expit),
    (functions.softplus, lambda x: np.logaddexp(0, x)),
    (lambda x: functions.sqrt(x * x + 1.0), lambda x: np.sqrt(x * x + 1)),
    (lambda x: reciprocal(2.0 + functions.square(x)), lambda x: 1 / (2 + x**2)),
    (lambda x: functions.log(functions.ilogit(x)), special.log_expit),
    (lambda x: functions.log(1.0 - functions.ilogit(x)), lambda x: special.log_expit(-x)),
    (lambda x: functions.log(3.0 * functions.exp(x)), lambda x: x + np.log(3)),
    (lambda x: 1.0 - 0.5 * x,) * 2,
]
BINARY = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a - b,) * 2,
    (lambda a, b: 0.3 * (a * b),) * 2,
    (lambda a, b: a / (b * b + 1.0),) * 2,
    (functions.log_add_exp, np.logaddexp),
    (lambda a, b: functions.maximum(a, b + 0.37), lambda a, b: np.maximum(a, b + 0.37)),
    (
        lambda a, b: functions.where(functions.less(a, 0.123), a, b),
        lambda a, b: np.where(a < 0.123, a, b),
    ),
]


def build_random_graph(seed, x):
    """Apply the formula that `seed` selects to `x`, an Expr or a NumPy vector."""
    rng, backend, size = np.random.default_rng(seed), int(isinstance(x, np.ndarray)), x.shape[0]
    pool = [x]

    def choose_operand():
        """Return a contiguous, reversed, gathered, broadcast or constant vector."""
        vector, kind = pool[rng.integers(len(pool))], rng.integers(7)
        if kind == 6:
            values = rng.choice([0.0, 1.0, -1.5, 0.7], size)
            return values if backend else x.wrap_operand(values)
        index_patterns = [
            np.arange(size)[::-1],
            rng.integers(size, size=size),
            np.full(size, size // 2),
        ]
        return vector[index_patterns[kind]] if kind < 3 else vector

    for _ in range(12):
        kind = rng.random()
        if kind < 0.3:
            pool.append(UNARY[rng.integers(len(UNARY))][backend](choose_operand()))
        elif kind < 0.8:
            pool.append(
                BINARY[rng.integers(len(BINARY))][backend](choose_operand(), choose_operand())
            )
        elif kind < 0.9:
            design = (
                rng.normal(size=(size, size)) * (rng.random((size, size)) < rng.random()) / size
            )
            pool.append(
                design @ choose_operand() if backend else choose_operand()[None].dot(design)
            )
        else:
            pool.append(choose_operand() + choose_operand().dot(choose_operand()) * (0.3 / size))
    return pool[-1] + pool[-2] * 0.5 + pool[-3]


def create_inputs(seed, sizes=(1, 3, 9, 20, 70)):
    rng, dag = np.random.default_rng([seed, 1]), ExpressionGraph()
    size = rng.choice(sizes)
    return Expr(dag, dag.add_variables(size, -2.0, 2.0)), rng.uniform(-2, 2, size)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_match_numpy_and_respect_bounds(seed):
    x, values = create_inputs(seed)
    result, expected = build_random_graph(seed, x), build_random_graph(seed, values)
    np.testing.assert_allclose(evaluate(result, x, values), expected, rtol=1e-11, atol=1e-12)
    low, high = x.dag.get_bounds(result.refs)
    assert np.all((low - 1e-9 <= expected) & (expected <= high + 1e-9))


@pytest.mark.parametrize("seed", SEEDS)
def test_gradient_of_input_subset_matches_finite_differences(seed):
    x, values = create_inputs(seed)
    input_indices = np.arange(len(values))[:: 1 + seed % 2]
    total = build_random_graph(seed, x).sum()
    registers = Registers(
        Program(total, x.refs[input_indices], gradient=True), ChainContext(values.copy(), 0)
    )
    registers.run(registers.prologue)
    for point in (
        0.5 * values[input_indices],
        values[input_indices],
    ):  # the second run must ignore the first
        registers.inputs[:] = point
        registers.run(registers.differentiate)
    for direction in np.random.default_rng(seed).normal(size=(3, len(input_indices))):
        step = np.bincount(input_indices, 1e-6 * direction, len(values))
        change = build_random_graph(seed, values + step) - build_random_graph(seed, values - step)
        assert registers.gradient @ direction == pytest.approx(change.sum() / 2e-6, 1e-5, 1e-6)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_substitution_matches_numpy(seed):
    x, values = create_inputs(seed)
    dag, result = x.dag, build_random_graph(seed, x)
    folded = Expr(dag, dag.substitute(result.refs, x.refs, x.wrap_operand(values).refs))
    np.testing.assert_allclose(folded.values, build_random_graph(seed, values), atol=1e-10)
    u = Expr(dag, dag.add_variables(len(values)))
    substituted = Expr(dag, dag.substitute(result.refs, x.refs, functions.ilogit(u).refs))
    expected = build_random_graph(seed, special.expit(values))
    np.testing.assert_allclose(evaluate(substituted, u, values), expected, atol=1e-10)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_terms_preserve_sum(seed):
    x, values = create_inputs(seed)
    terms = Terms.from_expressions(x.dag, [build_random_graph(seed, x), x[:1].broadcast_to((4,))])
    expected = build_random_graph(seed, values).sum() + 4 * values[0] - terms.offset
    assert evaluate(terms.build_sum(), x, values) == pytest.approx([expected], abs=1e-9)
    assert evaluate(terms.build_term_values(), x, values).sum() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_terms_take_and_drop_count_the_offset_once(seed):
    x, values = create_inputs(seed)
    terms = Terms.from_expressions(x.dag, [build_random_graph(seed, x) + 2.5])
    expected = (build_random_graph(seed, values) + 2.5).sum()
    mask = np.random.default_rng(seed).random(len(terms)) < 0.5
    for index in (mask, np.flatnonzero(mask)):
        taken, remaining = terms.take(index), terms.drop(index)
        assert (taken.offset, remaining.offset) == (0, terms.offset)
        joined = taken + remaining
        assert evaluate(joined.build_sum(), x, values) + joined.offset == pytest.approx(expected)
    assert terms.select_dependent(x.refs).offset == terms.group_by_dependency(x.refs)[0].offset == 0


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_linear_form_preserves_row_sums(seed):
    x, values = create_inputs(seed, sizes=(1, 3, 9))  # larger forms may exceed the size limit
    dag, refs = x.dag, build_random_graph(seed, x).refs
    active = dag.mark_descendants(x.refs[:2])
    form = collect_linear_form(dag, build_single_ref_rows(refs), len(refs), active, max_depth=30)
    assert not dag.mark_ancestors(form.factor)[x.refs[:2]].any()
    parts = evaluate(Expr(dag, np.stack([form.factor, form.first, form.second])), x, values)
    actual = np.bincount(form.row, form.weight * parts.prod(axis=0), len(refs))
    np.testing.assert_allclose(actual, build_random_graph(seed, values), atol=1e-9)


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_link_retries_when_initial_capacity_is_exceeded(seed, monkeypatch):
    x, values = create_inputs(seed)
    total = build_random_graph(seed, x).sum()
    expected = evaluate_gradient(total, x, values)
    monkeypatch.setattr(link, "_MAX_INITIAL_CAPACITY", 16)
    np.testing.assert_array_equal(evaluate_gradient(total, x, values), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_strip_mining_preserves_sums_and_gradient(seed, monkeypatch):
    monkeypatch.setattr(strip_mining, "_MIN_STRIP_NODES", 1 + seed % 5)
    monkeypatch.setattr(strip_mining, "_MIN_STRIP_TERMS", 1 + seed % 3)
    x, values = create_inputs(seed, sizes=(40, 70, 200))
    terms = Terms.from_expressions(
        x.dag, [build_random_graph(seed, x), functions.softplus(x * x[0])]
    )
    input_indices, row_count = np.arange(len(values))[:: 1 + seed % 2], 3 if seed % 4 == 0 else 1
    row = np.random.default_rng(seed).integers(row_count, size=len(terms))
    remainder, parts = strip_mining.split_into_strips(terms, x.refs[input_indices], row, row_count)
    assert parts.strip.max() >= 4
    program = Program(remainder, x.refs[input_indices], gradient=row_count == 1, parts=parts)
    registers = Registers(program, ChainContext(values.copy(), 0))
    registers.run(registers.prologue)
    expected = evaluate(terms.build_sum(row, row_count), x, values)
    for routine in (registers.body, registers.differentiate):
        for point in (0.5 * values[input_indices], values[input_indices]):
            registers.inputs[:] = point
            registers.run(routine)
        np.testing.assert_allclose(registers.outputs, expected, rtol=1e-10, atol=1e-10)
    if row_count == 1:
        expected_gradient = evaluate_gradient(terms.build_sum(), x, values)[input_indices]
        np.testing.assert_allclose(registers.gradient, expected_gradient, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("size", [1, 40])
def test_product_with_zero_absorbs_inf_and_nan(size):
    dag = ExpressionGraph()
    x = Expr(dag, dag.add_variables(2 * size).reshape(2, size))
    for factor in (np.inf, np.nan):
        values = np.repeat([0.0, factor], size)
        for result in (x[0] * x[1], x[0].dot(x[1]), x[0, :1] * x[1], x[0] * x[1, :1]):
            assert not evaluate(result, x, values).any()


def test_unselected_branch_affects_neither_value_nor_gradient():
    dag = ExpressionGraph()
    x = Expr(dag, dag.add_variables(1))
    y = functions.where(functions.less(x, 0.0), 3.0 * x, functions.sqrt(x)).sum()
    assert (evaluate(y, x, [-1.0]), evaluate_gradient(y, x, [-1.0])) == (-3, 3)


def test_program_without_outputs_returns_empty_array():
    x, values = create_inputs(0)
    assert evaluate(x[:0], x, values).shape == (0,)


def test_symbolic_index_selects_element_or_gives_nan():
    dag = ExpressionGraph()
    x = Expr(dag, dag.add_variables(4))
    y = functions.select_element(functions.square(x[:3]).pack_vector(), x[3])
    assert evaluate_gradient(y, x, [1, 5, 3, 2]).tolist() == [0, 10, 0, 0]
    for invalid_index in (0, 4, 1.5, np.nan, -1e300):
        assert np.isnan(evaluate(y, x, [1, 5, 3, invalid_index]))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_simd_lanes_match_numpy(seed):
    """The inputs are every second variable, and an array operation reads all the results."""
    x, values = create_inputs(seed, sizes=(1, 3, 9, 20, 250))
    result = build_random_graph(seed, x)
    index = 1.0 + functions.less(x[0], 0.0) * (len(values) - 1.0)
    result = result + functions.select_element(result.pack_vector(), index)
    registers = Registers(Program(result, x.refs[::2]), ChainContext(values, 0))
    evaluator = batch_interpreter.build_batch_evaluator(registers, uses_simd=True)
    for points in np.random.default_rng(seed).uniform(
        -2, 2, (2, batch_interpreter.LANE_COUNT, len(values))
    ):
        values[:] = points[0]
        points[:, 1::2] = values[1::2]
        registers.run(registers.prologue)
        evaluator.invalidate_constants()
        evaluator.inputs[:] = points[:, ::2].T
        address, *arguments = evaluator.body.tolist()
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address)(*arguments)
        for point, outputs in zip(points, evaluator.outputs.T, strict=True):
            expected = build_random_graph(seed, point)
            expected = expected + expected[-1 if point[0] < 0 else 0]
            np.testing.assert_allclose(outputs, expected, rtol=1e-11, atol=1e-12)


def test_equality_of_an_integer_folds_only_beyond_its_bounds():
    dag = ExpressionGraph()
    count = 1.0 + functions.less(Expr(dag, dag.add_variables(1)), 0.0)
    result = functions.equal(count, np.array([0.0, 1.0, 2.0, 3.0]))
    np.testing.assert_array_equal(result.values, [0, np.nan, np.nan, 0])


def _reverse_scale(y, x, factor, dy, dx, dfactor):
    dx[0] += dy[0] * factor[0]
    dfactor[0] += dy[0] * x[0]


@primitive(operation.ARRAY, reverse=_reverse_scale)
def _scale(y, x, factor):
    y[0] = x[0] * factor[0]


@pytest.mark.parametrize("count", [1, 5, 400])
def test_adjoint_of_constant_operand_does_not_overwrite_registers(count):
    dag, values, factors = ExpressionGraph(), np.linspace(1, 2, count), np.arange(count) + 2.0
    x = Expr(dag, dag.add_variables(count))
    total = _scale(functions.square(x), factors).sum()
    np.testing.assert_allclose(evaluate_gradient(total, x, values), 2 * values * factors)


@pytest.mark.parametrize("size", [5, 12, 31, 250])
def test_product_that_is_shared_by_many_sums_has_its_value_and_gradient(size):
    dag = ExpressionGraph()
    x, values = Expr(dag, dag.add_variables(size + 2)), np.linspace(-1.0, 2.0, size + 2)
    pairs = np.tile(np.arange(2), (size, 1))
    left, right = (
        x[pairs * np.arange(2, size + 2)[:, None]],
        x[1 + pairs * np.arange(1, size + 1)[:, None]],
    )
    sums = left.dot(right)  # x₀x₁ + xᵢ²
    expected = values[0] * values[1] + values[2:] ** 2
    np.testing.assert_allclose(evaluate(sums, x, values), expected)
    gradient = evaluate_gradient(functions.square(sums).sum(), x, values)
    np.testing.assert_allclose(gradient[:2], 2 * expected.sum() * values[1::-1])
    np.testing.assert_allclose(gradient[2:], 4 * expected * values[2:])
