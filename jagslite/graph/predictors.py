"""Reads an expression over many rows as a design matrix times coefficients, with no node for a row.

`b0 + inprod(X[i, ], b) + c * z[i]` has three blocks: a column of ones, `X` and `z`. Where the model
reads all rows of the data in order, a block is a view of the data.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Array, IterationSpace, find_references
from jagslite.graph.data_rows import find_data_rows, selects_all_rows
from jagslite.graph.expressions import Evaluator
from jagslite.ir.algebra import multiply_refs
from jagslite.ir.expr import Expr, reciprocal
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import exp, ilogit
from jagslite.ir.refs import ONE, ZERO, are_nodes, encode_scalar
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import tree
from jagslite.library import registry
from jagslite.library.design_matrices import Block, get_coefficients
from jagslite.library.matrix_products import build_row_products
from jagslite.library.special import phi

_INVERSE_LINKS = {"exp": exp, "ilogit": ilogit, "phi": phi}
_MINUS_ONE = encode_scalar(-1.0)
_MAX_BLOCK_COUNT = 1024  # bounds the growth of nested sums


class NotLinearError(Exception):
    """An expression is not a product of finite data with coefficients that all rows share."""


class Predictor(NamedTuple):
    """Row i is `inverse_link` of row i of the sum of `blocks`. An empty name is the identity."""

    blocks: list[Block]
    inverse_link: str = ""

    @property
    def is_constant(self) -> bool:
        return not are_nodes(get_coefficients(self.blocks)).any()

    @property
    def varies_by_row(self) -> bool:
        return not all(map(_is_ones, self.blocks))

    def take(self, rows: Ints) -> "Predictor":
        """Return a copy of some `rows`."""
        blocks = [
            block._replace(values=block.values[slice(len(rows)) if _is_ones(block) else rows])
            for block in self.blocks
        ]
        return Predictor(blocks, self.inverse_link)

    def build_rows(self, dag: ExpressionGraph, min_intact_width: float = math.inf) -> Expr:
        """Return the rows as nodes, with `multiply_row` for a block of `min_intact_width`."""
        parts = []
        for values, coefficients in self.blocks:
            vector, is_wide = Expr(dag, coefficients[None]), len(coefficients) >= min_intact_width
            parts.append((is_wide and build_row_products(values, vector)) or vector.dot(values))
        total = sum(parts[1:], parts[0])
        return _INVERSE_LINKS[self.inverse_link](total) if self.inverse_link else total


class PredictorReader:
    """Reads expressions of `row_count` rows: the iterations of `space`, or a vector's elements.

    `space` is a loop from 1 to `row_count`, or a single iteration. `known` has the predictors of
    the arrays that are defined already.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        space: IterationSpace,
        row_count: int,
        known: Mapping[str, Predictor],
    ) -> None:
        self._evaluator, self._scope, self._dag = evaluator, evaluator.scope, evaluator.dag
        self._space, self._row_count, self._known = space, row_count, known
        self._ones = np.broadcast_to(1.0, (row_count, 1))

    def read_predictor(self, expression: tree.Expression) -> Predictor:
        """Return the value of `expression`, or raise `NotLinearError`."""
        if isinstance(expression, tree.Reference) and expression.name in self._known:
            array = self._scope.resolve_array(expression)
            if array.shape != (self._row_count,) or not self.selects_rows(expression):
                raise NotLinearError
            return self._known[expression.name]
        if (column := self._find_data_rows(expression)) is not None and column.shape[1] == 1:
            return Predictor([self._build_block(column, np.array([ONE]))])
        if not isinstance(expression, tree.Call) or self._is_leaf(expression):
            return self._read_leaf(expression)
        if registry.is_user_defined(expression.name):
            raise NotLinearError
        return self._read_call(expression)

    def selects_rows(self, reference: tree.Reference) -> bool:
        """Return whether `reference`, to a vector, is its element i in row i."""
        indices = reference.indices or (None,)
        return len(indices) == 1 and selects_all_rows(
            self._evaluator, indices[0], self._space, self._row_count
        )

    def _read_call(self, call: tree.Call) -> Predictor:
        name, arguments = call.name, call.arguments
        signature, first = (name, len(arguments)), arguments[0]
        if name in _INVERSE_LINKS and len(arguments) == 1:
            return Predictor(self._read_linear(first), name)
        if signature == ("-", 1):
            return Predictor(self._negate(self._read_linear(first)))
        if _is_sum(call):
            return Predictor(self._read_sum(call))
        if signature == ("*", 2):
            return self._multiply(*map(self.read_predictor, arguments))
        if signature == ("/", 2):
            return self._multiply(self.read_predictor(first), self._read_reciprocal(arguments[1]))
        if signature == ("%*%", 2) or (signature == ("inprod", 2) and self._space.counters):
            return self._read_matrix_product(*arguments)
        is_product = isinstance(first, tree.Call) and first.name == "*"
        if signature == ("sum", 1) and is_product and self._space.counters:
            assert isinstance(first, tree.Call)
            return self._read_matrix_product(*first.arguments)
        raise NotLinearError

    def _read_sum(self, expression: tree.Expression) -> list[Block]:
        """Read a + b - c + … without recursing once per term."""
        calls = []
        while isinstance(expression, tree.Call) and _is_sum(expression):
            calls.append(expression)
            expression = expression.arguments[0]
        blocks = list(self._read_linear(expression))
        for call in reversed(calls):
            term = self._read_linear(call.arguments[1])
            blocks += term if call.name == "+" else self._negate(term)
            if len(blocks) > _MAX_BLOCK_COUNT:
                raise NotLinearError
        return blocks

    def _read_linear(self, expression: tree.Expression) -> list[Block]:
        return _get_linear_blocks(self.read_predictor(expression))

    def _read_reciprocal(self, expression: tree.Expression) -> Predictor:
        block, *others = self._read_linear(expression)
        if others or len(block.coefficients) > 1 or block.coefficients[0] == ZERO:
            raise NotLinearError
        values = block.values if _is_ones(block) else 1 / block.values
        return Predictor(
            [self._build_block(values, reciprocal(Expr(self._dag, block.coefficients)).refs)]
        )

    def _read_matrix_product(self, matrix: tree.Expression, vector: tree.Expression) -> Predictor:
        if self._space.counters and self._reads_counter(vector):
            matrix, vector = vector, matrix
        if self._reads_counter(vector):
            raise NotLinearError
        values = self._find_data_rows(matrix)
        if values is None and self.is_data(matrix):
            values = self._evaluate_rows(matrix).values
        coefficients = self._evaluator.evaluate_expression(vector, self._space)
        if values is None or values.shape != (self._row_count, coefficients.shape[-1]):
            raise NotLinearError
        if len(coefficients.shape) != 2:
            raise NotLinearError
        return Predictor([self._build_block(values, coefficients.refs[0])])

    def _read_leaf(self, expression: tree.Expression) -> Predictor:
        """Return a value that is either equal in all rows, or a constant in each."""
        if not self._is_leaf(expression):
            raise NotLinearError
        value = self._evaluate_rows(expression)
        if value.shape == (1,) and not np.isinf(value.values[0]):
            return Predictor([Block(self._ones, value.refs)])
        if value.shape != (self._row_count,):
            raise NotLinearError
        return Predictor([self._build_block(value.values[:, None], np.array([ONE]))])

    def _evaluate_rows(self, expression: tree.Expression) -> Expr:
        """Return `expression` with the rows on its first axis, whose length is 1 for a scalar."""
        if not self._space.counters and _has_matrix_product(expression):
            raise NotLinearError  # `t(X) %*% X` is too costly to evaluate a second time
        value = self._evaluator.evaluate_expression(expression, self._space)
        return value if self._space.counters or len(value.shape) == 1 else value[0]

    def _is_leaf(self, expression: tree.Expression) -> bool:
        """Return whether evaluating `expression` makes no node for a row."""
        if self._space.counters:
            return not self._reads_counter(expression) or self.is_data(expression)
        arrays = self._find_arrays(expression)
        return all(x.shape[0] != self._row_count for x in arrays) or self.is_data(expression)

    def _reads_counter(self, expression: tree.Expression) -> bool:
        return any(r.name in self._space.counters for r in find_references(expression))

    def is_data(self, expression: tree.Expression) -> bool:
        """Return whether `expression` reads only constants."""
        return all(
            array.name not in self._known
            and (array.relation is None or not are_nodes(array.refs).any())
            for array in self._find_arrays(expression)
        )

    def _find_arrays(self, expression: tree.Expression) -> list[Array]:
        references = find_references(expression, values_only=True)
        counters = self._space.counters
        return [self._scope.resolve_array(r) for r in references if r.name not in counters]

    def _find_data_rows(self, expression: tree.Expression) -> Floats | None:
        rows = find_data_rows(self._evaluator, expression, self._space)
        return rows if rows is not None and len(rows) == self._row_count else None

    def _build_block(self, values: Floats, coefficients: Ints) -> Block:
        """Return a block in which, as in a sum, a column of zeros does not read its coefficient."""
        squared_norms = np.einsum("ij,ij->j", values, values)
        if not np.isfinite(squared_norms).all():
            raise NotLinearError
        is_zero = squared_norms == 0
        is_zero[is_zero] = ~values[:, is_zero].any(axis=0)  # a square can underflow
        return Block(values, np.where(is_zero, ZERO, coefficients))

    def _negate(self, blocks: list[Block]) -> list[Block]:
        return self._scale_blocks(blocks, Block(self._ones, np.array([_MINUS_ONE])))

    def _multiply(self, left: Predictor, right: Predictor) -> Predictor:
        if left.inverse_link or len(get_coefficients(left.blocks)) > 1:
            left, right = right, left
        factor, *others = _get_linear_blocks(left)
        if others or len(factor.coefficients) > 1:
            raise NotLinearError
        if right.inverse_link == "exp" and factor.coefficients[0] == ONE:  # an exposure
            offset = self._build_block(np.log(factor.values), factor.coefficients)
            return Predictor([*right.blocks, offset], "exp")
        return Predictor(self._scale_blocks(_get_linear_blocks(right), factor))

    def _scale_blocks(self, blocks: list[Block], factor: Block) -> list[Block]:
        """Return the product of `blocks` with a `factor` of one column."""
        scaled = []
        for block in blocks:
            scale = factor.coefficients.repeat(len(block.coefficients))
            coefficients = multiply_refs(self._dag, scale, block.coefficients)
            if _is_ones(factor) or _is_ones(block):
                scaled.append(Block((block if _is_ones(factor) else factor).values, coefficients))
            else:
                scaled.append(self._build_block(block.values * factor.values, coefficients))
        return scaled


def _has_matrix_product(expression: tree.Expression) -> bool:
    return isinstance(expression, tree.Call) and (
        expression.name == "%*%" or any(map(_has_matrix_product, expression.arguments))
    )


def _is_sum(call: tree.Call) -> bool:
    return call.name in ("+", "-") and len(call.arguments) == 2


def _get_linear_blocks(predictor: Predictor) -> list[Block]:
    if predictor.inverse_link:
        raise NotLinearError
    return predictor.blocks


def _is_ones(block: Block) -> bool:
    """Return whether `block` is the broadcast column of an intercept."""
    return block.values.strides[0] == 0 and block.values.shape[1] == 1 and block.values[0, 0] == 1
