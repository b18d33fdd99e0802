"""Builds the graph of a model from its syntax tree and data, after running its data block."""

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.data import Dataset
from jagslite.errors import (
    DataError,
    DataWarning,
    Error,
    ModelError,
    ModelWarning,
    find_nearest_name,
)
from jagslite.graph import case_mismatches
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.graph.violations import find_parameter_violation
from jagslite.ir.expr import Expr
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import format_expression
from jagslite.language.extensions import validate_jags_syntax
from jagslite.language.tree import ModelTree
from jagslite.warning_context import emit_warning


def build_graph(tree: ModelTree, data: Dataset, key: int, defers_rows: bool = False) -> Graph:
    """Return the graph of the model `tree` with `data`, whose codes are used as they are.

    `key` seeds the `~` nodes of the data block. With `defers_rows`, the rows of a large regression
    get their nodes when they are first read; see `deferral`. The variables are the same either way.
    """
    validate_jags_syntax(tree)
    try:
        graph = _build_blocks(tree, data, key)
    except (ModelError, DataError) as error:
        for mismatch in case_mismatches.find_mismatches(tree, data):
            try:
                _build_blocks(tree, case_mismatches.copy_under_model_name(data, mismatch), key)
            except Error as other_error:
                if not mismatch.is_suspicious or str(other_error) == str(error):
                    continue
            raise case_mismatches.build_error(mismatch.reference, mismatch.data_name) from None
        raise
    if not defers_rows:
        graph.expand_rows()
    return graph


def _build_blocks(tree: ModelTree, data: Dataset, key: int) -> Graph:
    values, used = dict(data.values), set[str]()
    if tree.data:
        block = Graph(tree.data, tree.declarations, values, data.unreadable)
        block.expand_rows()
        used |= block.arrays.keys()
        values |= _run_data_block(block, key)
    graph = Graph(tree.model, tree.declarations, values, data.unreadable)
    if tree.data:
        graph.prefix_lengths = block.prefix_lengths | graph.prefix_lengths
        graph.entirely_read_names |= block.entirely_read_names
        graph.index_names |= block.index_names
    graph.unused_names = [
        name for name in data.values if name not in used and name not in graph.arrays
    ]
    if data.unreadable:
        model_names = {name.casefold() for name in graph.arrays.keys() - values.keys()}
        graph.unused_names += [name for name in data.unreadable if name.casefold() in model_names]
    return graph


def build_forward_values(joint: Joint, refs: Ints, subject: str) -> Expr:
    """Return `refs` with each `~` node drawn given its parents. Errors name `subject`."""
    for factor in joint.latent + joint.censored:
        cause = (
            f"{subject} is only run forward, so `{factor.format_label(0)}` "
            "cannot be inferred from data there"
        )
        raise ModelError(cause, factor.relation.position)
    if violation := find_parameter_violation(joint.forward):
        raise violation
    if draws := joint.build_forward_draws():
        nodes, definitions = map(np.concatenate, zip(*draws, strict=True))
        refs = joint.dag.substitute(refs, nodes, definitions)
    return Expr(joint.dag, refs)


def _run_data_block(block: Graph, key: int) -> dict[str, Floats]:
    arrays = [array for array in block.arrays.values() if array.relation is not None]
    if not arrays:
        return {}
    refs = np.concatenate([array.refs.ravel() for array in arrays])
    flat = build_forward_values(Joint(block), refs, "the data block")
    values = evaluate(flat, key=key) if flat.is_symbolic.any() else flat.values
    parts = np.split(values, np.cumsum([array.refs.size for array in arrays]))
    return {
        array.name: part.reshape(array.refs.shape)
        for array, part in zip(arrays, parts, strict=False)
    }


def _check_single_iteration_loops(graph: Graph) -> None:
    """Warn of `for (i in N)`, which is valid but uses only one element of the data."""
    for loop in dict.fromkeys(loop for relation in graph.relations for loop in relation.loops):
        name = format_expression(loop.values)
        if name in graph.arrays and (refs := graph.arrays[name].refs).size == 1 < decode_constants(
            refs
        ):
            cause = f"this loop has one iteration, with `{loop.counter}` equal to `{name}`"
            diagnostic = ModelError(cause, loop.position, f"Did you mean `1:{name}`?")
            emit_warning(str(diagnostic), ModelWarning)


def check_unused_data(graph: Graph) -> None:
    """Warn of data that `graph` does not use, and of loops with a single iteration.

    Raises `DataError` if an unused name is that of an unobserved response in another case.
    """
    _check_single_iteration_loops(graph)
    if not graph.unused_names:
        return
    case_mismatches.check_responses(graph)
    unobserved = [factor.array.name for factor in graph.factors if factor.array.data is None]
    message = (
        "The model does not use "
        f"{', '.join(f'`{name}`' for name in graph.unused_names)} from the data."
    )
    for name in graph.unused_names:
        if match := find_nearest_name(name, unobserved):
            similarity = "is close to"
            if match.casefold() == name.casefold():
                similarity = "differs only in case from"
            message += (
                f" `{name}` {similarity} `{match}`, which has no data and so is left unobserved."
            )
    emit_warning(message, DataWarning)
