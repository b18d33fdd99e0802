"""The plan as users read it."""

import html
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagslite.dialects.translation import DEFAULT_DIALECT, Dialect
from jagslite.errors import UsageError, format_suggestion
from jagslite.graph.arrays import Array, Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.jit.pointers import Ints
from jagslite.planner.state import PlannerState

_CENSORED = "censored", "they enter as the probability of their interval"
_FORWARD = "forward", "no data depend on them, so they are drawn when monitored"


class Row(NamedTuple):
    """One row of a plan: the nodes as text, their sampler, the reason, and their variable names."""

    nodes: str
    sampler: str
    reason: str
    names: tuple[str, ...]


class Plan:
    """Which sampler updates which nodes, and why.

    Printing a plan gives a table, and iterating over it gives its rows. `plan["b"]` gives the
    samplers of the variable `b`, and raises `KeyError` if `b` has no unknown stochastic node.

    Attributes
    ----------
    dialect : Dialect
        The `name` of the dialect in which the model was read, and the `reason`.
    """

    def __init__(
        self, joint: Joint, state: PlannerState, dialect: Dialect = DEFAULT_DIALECT
    ) -> None:
        self.dialect = dialect
        self._joint, self._state = joint, state
        self.rows = [
            Row(self._format_nodes(a.variables), a.label, a.reason, self._get_names(a.variables))
            for a in state.assignments
        ]
        for factors, description in ((joint.censored, _CENSORED), (joint.forward, _FORWARD)):
            if factors:
                elements = _group_by_array([(f, f.elements.ravel()) for f in factors])
                names = tuple(array.name for array in elements)
                self.rows.append(Row(_format_elements(elements), *description, names))

    def explain(self, name: str) -> str:
        """Say why each rule of the planner did or did not take the nodes of a variable.

        Parameters
        ----------
        name : str
            The name of a variable with unknown stochastic nodes, without a subscript.

        Returns
        -------
        str
            One line for each rule, in the order in which the planner tried them.

        Raises
        ------
        UsageError
            If the variable has no unknown stochastic node.
        """
        known_names = [each for row in self.rows for each in row.names]
        if name not in known_names:
            cause = f"`{name}` has no sampler: it is not a variable with unknown `~` nodes"
            raise UsageError(cause, fix=format_suggestion(str(name), known_names))
        lines = [
            f"{row.sampler}: chosen, as {row.reason}"
            for row in self.rows[len(self._state.assignments) :]
            if name in row.names
        ]
        refs = [f.x.refs[f.x.is_symbolic] for f in self._joint.latent if f.array.name == name]
        if refs:
            lines += self._explain_rules(np.unique(np.concatenate(refs)))
        return "\n".join(lines)

    def _explain_rules(self, variables: Ints) -> Iterator[str]:
        remaining = variables

        def format_subset(subset: Ints) -> str:
            return "" if len(subset) == len(variables) else f" for {self._format_nodes(subset)}"

        for outcome in self._state.outcomes:
            rule = outcome.rule_name
            if not len(remaining):
                yield f"{rule}: not tried, as an earlier rule was chosen"
            for assignment in outcome.assignments:
                if len(subset := np.intersect1d(remaining, assignment.variables)):
                    yield f"{rule}: chosen{format_subset(subset)}, as {assignment.reason}"
                    remaining = np.setdiff1d(remaining, subset)
            unexplained = remaining
            for rejection in outcome.rejections:
                rejected = unexplained if rejection.variables is None else rejection.variables
                if len(subset := np.intersect1d(unexplained, rejected)):
                    yield f"{rule}: not used{format_subset(subset)}, as {rejection.reason}"
                    unexplained = np.setdiff1d(unexplained, subset)

    def _find_elements(self, variables: Ints) -> dict[Array, Ints]:
        selected = self._state.dag.build_mask(variables)
        factors = self._state.latent.select_factors(variables)
        return _group_by_array([(f, f.elements[gather_mask(selected, f.x.refs)]) for f in factors])

    def _format_nodes(self, variables: Ints) -> str:
        return _format_elements(self._find_elements(variables))

    def _get_names(self, variables: Ints) -> tuple[str, ...]:
        return tuple(array.name for array in self._find_elements(variables))

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> str:
        samplers = [row.sampler for row in self.rows if name in row.names]
        if not samplers:
            raise KeyError(name)
        return ", ".join(dict.fromkeys(samplers))

    def _format_dialect(self) -> str:
        return f"Dialect: {self.dialect.name}, as {self.dialect.reason}."

    def __repr__(self) -> str:
        return f"{self._format_table()}\n{self._format_dialect()}"

    def _format_table(self) -> str:
        if not self.rows:
            return "The model has no unknown nodes."
        lines = [("nodes", "sampler", "why"), *(row[:3] for row in self.rows)]
        widths = [min(max(len(line[column]) for line in lines), 40) for column in range(2)]
        return "\n".join(
            f"{nodes:{widths[0]}}  {sampler:{widths[1]}}  {why}" for nodes, sampler, why in lines
        )

    def _repr_html_(self) -> str:
        cells = ("".join(f"<td>{html.escape(text)}</td>" for text in row[:3]) for row in self.rows)
        header = "<tr><th>nodes</th><th>sampler</th><th>why</th></tr>"
        table = f"<table>{header}{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
        return f"{table}<p>{html.escape(self._format_dialect())}</p>"


def _group_by_array(parts: list[tuple[Factor, Ints]]) -> dict[Array, Ints]:
    """Return the flat element indices of each array, in the order of the model's relations."""
    by_array: dict[Array, list[Ints]] = {}
    for factor, elements in sorted(parts, key=lambda part: part[0].relation.index):
        by_array.setdefault(factor.array, []).append(elements)
    return {array: np.concatenate(elements) for array, elements in by_array.items()}


def _format_elements(elements_by_array: dict[Array, Ints]) -> str:
    labels = []
    for array, elements in elements_by_array.items():
        indices = np.unravel_index(elements, array.refs.shape)
        if len(elements) == np.prod([np.ptp(axis) + 1 for axis in indices]):
            labels.append(array.format_span_label(elements))
        else:
            labels.append(f"{array.name} ({len(elements)} elements)")
    return ", ".join(labels)
