"""Joint draws of some variables of an expression graph."""

from typing import NamedTuple

from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats, Ints
from jagslite.runtime.evaluation.draw_evaluation import evaluate_draws, find_inputs


class DrawTable(NamedTuple):
    variables: Ints  # sorted
    values: Floats  # (chain, draw, variable)

    @property
    def row_count(self) -> int:
        return int(self.values.shape[0] * self.values.shape[1])

    def get_rows(self, variables: Ints) -> Floats:
        """Return the draws of `variables` in all chains, as (row, variable)."""
        columns = self.values.take(self.variables.searchsorted(variables), axis=2)
        return columns.reshape(self.row_count, len(variables))

    def thin_draws(self, row_count: int) -> "DrawTable":
        """Return evenly spaced draws of each chain: at least `row_count` in all, or every one."""
        return self._replace(values=self.values[:, :: max(self.row_count // row_count, 1)])

    def evaluate_rows(self, x: Expr) -> Floats:
        """Return the flat `x`, which has no random operation, as (row, element)."""
        inputs, chain_count = find_inputs(x), len(self.values)
        draws = self.get_rows(inputs).reshape(*self.values.shape[:2], len(inputs))
        values = evaluate_draws(x, inputs, draws, range(chain_count))
        return values.reshape(self.row_count, x.refs.size)
