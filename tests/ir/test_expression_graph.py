import numpy as np
import pytest

from jagslite.codegen.program import evaluate
from jagslite.errors import LimitError
from jagslite.ir import expression_graph as expression_graph
from jagslite.ir import functions, refs
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, stack
from jagslite.ir.expression_graph import (
    MULTIPLE_DEPENDENCIES,
    NO_DEPENDENCY,
    CycleError,
    ExpressionGraph,
)
from jagslite.ir.refs import ZERO, are_nodes, decode_constants, encode_constants


def add_variables(count, *bounds, dag=None, **options):
    dag = ExpressionGraph() if dag is None else dag
    return Expr(dag, dag.add_variables(count, *bounds, **options))


def test_constant_refs_are_never_node_indices():
    with np.errstate(invalid="ignore"):
        numbers = np.array(
            [0, -0.0, 5e-324, 1, 1e308, np.inf, -np.inf, np.nan, np.inf * np.zeros(())]
        )
    assert not are_nodes(encode_constants(numbers)).any()
    np.testing.assert_array_equal(decode_constants(encode_constants(numbers)), numbers)


def test_equal_nodes_are_merged_after_table_growth():
    x = add_variables(3)
    first = functions.exp(x * x[::-1] + 2.0).refs
    assert first[0] == first[2] != first[1]
    scaled_refs = (x[:1] * np.arange(2.0, 50_000)).refs
    size = len(x.dag)
    assert (functions.exp(x[::-1] * x + 2.0).refs == first).all()
    assert ((x[:1] * np.arange(2.0, 50_000)).refs == scaled_refs).all()
    assert len(x.dag) == size
    actual = evaluate(Expr(x.dag, scaled_refs), x, [2, 0, 0])
    np.testing.assert_array_equal(actual, 2 * np.arange(2.0, 50_000))


def test_simplified_expressions_create_no_nodes():
    x = add_variables(1, 0.0, 1.0)
    assert (1.0 * x + 0.0).refs == x.refs == functions.where(x.wrap_operand([1.0]), x, 5.0).refs
    assert (0.0 * x).refs == ZERO == functions.require_nonnegative(1.0 - x).refs
    assert functions.exp(x.wrap_operand([0.0])).values == 1
    assert len(x.dag) == 2


def test_positivity_constraint_is_kept_for_integer_that_can_be_zero():
    assert functions.require_positive(add_variables(1, 0.0, 3.0, is_integer=True)).is_symbolic


@pytest.mark.parametrize(
    ("formula", "low", "high", "is_integer"),
    [
        (lambda k, x: 2.0 * k - 1.0, 1, 5, True),
        (lambda k, x: 0.5 * k, 0.5, 1.5, False),
        (lambda k, x: k * x, -3, np.inf, False),
        (lambda k, x: functions.exp(x), np.exp(-1), np.inf, False),
        (lambda k, x: functions.floor(x), -1, np.inf, True),
        (lambda k, x: functions.minimum(k, 2.0), 1, 2, True),
        (lambda k, x: functions.where(x, k, 7.0), 1, 7, True),
    ],
)
def test_bounds_and_integrality_are_propagated(formula, low, high, is_integer):
    k = add_variables(1, 1.0, 3.0, is_integer=True)
    refs = formula(k, add_variables(1, -1.0, dag=k.dag)).refs
    assert np.ravel(k.dag.get_bounds(refs)) == pytest.approx([low, high])
    assert k.dag.are_integer(refs) == is_integer


def test_narrow_bounds_rounds_inwards_and_ignores_empty_interval():
    k = add_variables(2, 0.0, 9.0, is_integer=True)
    k.dag.narrow_bounds(k.refs, np.array([1.5, 5.0]), np.array([4.5, 3.0]))
    assert np.transpose(k.dag.get_bounds(k.refs)).tolist() == [[2, 4], [0, 9]]


def test_substitute_grows_table_for_chained_definitions():
    x = add_variables(30_000)
    dag = x.dag
    last = dag.substitute(x.refs[-1:], x.refs[1:], functions.sqrt(x[:-1] * x[:-1] + 1.0).refs)
    assert evaluate(Expr(dag, last), x[:1], [1.0]) == pytest.approx([30_000**0.5])


def test_substitute_reports_nodes_on_cycle():
    x = add_variables(4)
    with pytest.raises(CycleError) as caught:
        x.dag.substitute(x.refs, x.refs[:3], (x[[1, 2, 1]] + 1.0).refs)
    assert set(caught.value.nodes) & set(x.refs) == set(x.refs[1:3])


def test_dependency_queries_follow_operands():
    x = add_variables(4)
    y = stack([functions.exp(x[1]), x[0] * x[1], x[3] + 1.0, x.wrap_operand(2.0)])
    dag = x.dag
    assert dag.find_unique_dependencies(x.refs[:3], y.refs).tolist() == [
        1,
        MULTIPLE_DEPENDENCIES,
        NO_DEPENDENCY,
        NO_DEPENDENCY,
    ]
    assert dag.mark_ancestors(y.refs[:2])[x.refs].tolist() == [True, True, False, False]
    assert dag.mark_descendants(x.refs[:1])[y.refs[:3]].tolist() == [False, True, False]
    independent = Terms.from_expressions(dag, [y]).find_independent_set(x.refs, np.arange(1, 5))
    assert independent.tolist() == [False, True, True, True]


def test_graph_growth_raises_at_node_limit(monkeypatch):
    x = add_variables(1)
    monkeypatch.setattr(expression_graph, "MAX_NODES", 10_000)
    with pytest.raises(LimitError, match="10,000 operations"):
        functions.exp(x + np.arange(20_000.0))


@pytest.mark.parametrize("count", [0, 5, 3000])
@pytest.mark.parametrize("upper_bound", [1, 50, 2**40])
def test_argsort_and_factorize_match_numpy(count, upper_bound):
    a, b = np.random.default_rng(count).integers(upper_bound, size=(2, count))
    np.testing.assert_array_equal(refs.argsort_columns(a, b), np.lexsort((b, a)))
    np.testing.assert_array_equal(refs.argsort_columns(a), np.argsort(a, kind="stable"))
    for actual, expected in zip(
        refs.factorize_keys(a), np.unique(a, return_inverse=True), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
