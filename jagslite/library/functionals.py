"""Functions whose argument is a function: `ode.solution`, `ode.block`, `integral` and `solution`.

`dialects.functionals` translates a model into these internal names, which a model cannot spell. The
argument of a function is a *bound variable*: a node with the distribution `BOUND_VARIABLE`. A call
becomes a marker node, which `graph.functionals` replaces by a solver once the graph is complete.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, unpack_vector
from jagslite.ir.functions import select_element
from jagslite.library import registry
from jagslite.library.formulas import full_like
from jagslite.library.specs import DistributionSpec, ShapeError, declare_function

BOUND_VARIABLE = DistributionSpec(
    "_bound", "The argument of a function.", (), lambda x: full_like(x, 0.0), None
)


def _define_marker(name: str) -> op.Operation:
    def raise_unresolved() -> None:
        raise AssertionError(f"a marker of `{name}` is never evaluated")

    marker = op.Operation(raise_unresolved, op.ARRAY)
    marker.name = name
    return marker


# The operands of a marker are vectors: the function's values, its bound variables, the tolerance,
# and then the grid, origins and increments of an ODE, or the limits of an integral or root.
ODE_MARKER, INTEGRAL_MARKER, ROOT_MARKER = map(_define_marker, ["ode", "integral", "solution"])


def _flatten_batch(x: Expr) -> Expr:
    return x.reshape(x.shape[0], -1)


def _make_marker(marker: op.Operation, operands: list[Expr], width: int) -> Expr:
    """Return the (batch, `width`) results of a batch of `marker` nodes."""
    dag, tolerance = operands[0].dag, operands[2]
    if len(tolerance.shape) > 1 or not (tolerance.values > 0).all():
        raise ShapeError("the tolerance must be one positive number that is fixed by the data")
    columns = dag.stage_operands([_flatten_batch(x).pack_vector().refs for x in operands])
    return unpack_vector(Expr(dag, dag.make_nodes(marker.code, columns, width=width)), width)


def _build_ode(
    increments: Expr,
    grid: Expr,
    derivatives: Expr,
    states: Expr,
    time: Expr,
    origins: Expr,
    tolerance: Expr,
    block: Expr,
) -> Expr:
    if max(len(x.shape) for x in (grid, states, origins)) > 2:
        raise ShapeError("the times, the states and the origins must be vectors")
    increments, grid, states, origins = map(_flatten_batch, (increments, grid, states, origins))
    state_count, block_count = states.shape[1], origins.shape[1]
    row_count, remainder = divmod(increments.shape[1], state_count)
    if remainder or not 1 <= row_count <= block_count:
        raise ShapeError(
            f"there are {increments.shape[1]} initial values for {state_count} states"
            + f" and {block_count} origins" * (block_count > 1)
        )
    if (np.diff(origins.values) < 0).any():
        raise ShapeError("the origins must not decrease")
    if (grid.values < origins.values[:, :1]).any():
        raise ShapeError("a time of the grid precedes the origin")
    variables = np.hstack(
        [
            states.refs,
            *(np.broadcast_to(x.refs[:, None], states[:, :1].shape) for x in (time, block)),
        ]
    )
    operands = [derivatives, Expr(states.dag, variables), tolerance, grid, origins, increments]
    values = _make_marker(ODE_MARKER, operands, grid.shape[1] * state_count)
    return values.reshape(-1, *(size for size in (grid.shape[1], state_count) if size > 1))


def _build_on_interval(
    marker: op.Operation, value: Expr, variable: Expr, lower: Expr, upper: Expr, tolerance: Expr
) -> Expr:
    if max(len(x.shape) for x in (value, variable, lower, upper)) > 1:
        raise ShapeError("the function and its limits must be scalars")
    if math.inf in np.abs(np.concatenate([lower.values, upper.values])):
        raise ShapeError("the limits must be finite")
    return _make_marker(marker, [value, variable, tolerance, lower, upper], 1)[:, 0]


registry.INTERNAL_DISTRIBUTIONS[BOUND_VARIABLE.name] = BOUND_VARIABLE
registry.INTERNAL_FUNCTIONS |= {
    spec.name: spec
    for spec in (
        declare_function("_ode", "init, grid, D, C, t, origins, tol, block", "", _build_ode),
        declare_function(
            "_integral", "F, x, a, b, tol", "", lambda *a: _build_on_interval(INTEGRAL_MARKER, *a)
        ),
        declare_function(
            "_solution", "F, x, a, b, tol", "", lambda *a: _build_on_interval(ROOT_MARKER, *a)
        ),
        declare_function(
            "_piecewise",
            "v, block",
            "",
            lambda pieces, block: select_element(_flatten_batch(pieces).pack_vector(), block),
        ),
    )
}
