"""Loading and validation of the user's initial values, and the seeds of the chains."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jagslite import data
from jagslite.data.sources import load_chains
from jagslite.errors import DataError, DataWarning, UsageError, format_suggestion
from jagslite.graph.arrays import Array, describe_shape, squeeze_shape
from jagslite.graph.graph import Graph
from jagslite.ir.operation import VARIABLE
from jagslite.ir.refs import NOT_A_NUMBER, decode_constants
from jagslite.ir.small_arrays import find_nonzero
from jagslite.warning_context import emit_warning


def load_initial_values(inits: Any, chain_count: int) -> list[data.Dataset]:
    """Return the initial values of each of `chain_count` chains.

    `inits` is one source for all chains, a source for each, or a function that returns one. The
    function may take the chain's number, from 1. If a single file holds several lists, the chains
    take them in rotation.
    """
    if callable(inits):
        required_count = sum(
            p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            for p in inspect.signature(inits).parameters.values()
        )
        if required_count > 1:
            raise UsageError("a function given as `inits` takes the chain's number, or nothing")
        return [
            data.load(inits(chain + 1) if required_count else inits())
            for chain in range(chain_count)
        ]
    if isinstance(inits, Sequence) and not isinstance(inits, str | os.PathLike):
        if len(inits) not in (1, chain_count):
            raise UsageError(
                f"`inits` has {len(inits)} entries, but there are {chain_count} chains"
            )
        if len(inits) > 1:
            return [data.load(source) for source in inits]
        (inits,) = inits
    datasets = load_chains(inits)
    if len(datasets) > chain_count:
        message = f"`{inits}` has initial values for {len(datasets)} chains"
        emit_warning(
            f"{message}, but `chains` is {chain_count}. The rest are not used.", DataWarning
        )
    return [datasets[chain % len(datasets)] for chain in range(chain_count)]


def derive_chain_keys(seed: int | None, inits: Sequence[data.Dataset]) -> list[int]:
    """Return a random key for the data block, followed by one for each chain.

    A chain's `.RNG.seed` or `.RNG.state` is mixed with its number, so no two chains are the same.
    """

    def derive_keys(entropy: int | list[int] | None) -> list[int]:
        keys = np.random.SeedSequence(entropy).generate_state(len(inits) + 1, np.uint64)
        return list(keys.view(np.int64).tolist())

    keys = derive_keys(seed)
    for chain, dataset in enumerate(inits, start=1):
        if rng_settings := [
            dataset.settings[n] for n in (".RNG.seed", ".RNG.state") if n in dataset.settings
        ]:
            seeded_keys = derive_keys(list(repr((seed, rng_settings)).encode()))
            keys[chain] = seeded_keys[chain]
            if chain == 1:
                keys[0] = seeded_keys[0]
    return keys


def map_chain_values(graph: Graph, inits: Sequence[data.Dataset]) -> list[dict[int, float]]:
    """Return `map_initial_values` for each chain. Chains that share a dataset share the result."""
    distinct = {id(dataset): dataset for dataset in inits}
    values = {key: map_initial_values(graph, dataset) for key, dataset in distinct.items()}
    return [values[id(dataset)] for dataset in inits]


def map_initial_values(graph: Graph, inits: data.Dataset) -> dict[int, float]:
    """Return the initial value of each variable that `inits` sets."""
    initial_values: dict[int, float] = {}
    for name, error in inits.unreadable.items():
        if name in graph.arrays:
            raise error
    for name, values in inits.values.items():
        if name not in graph.arrays:
            message = f"The model has no node `{name}`, so its initial value is not used."
            emit_warning(f"{message} {format_suggestion(name, graph.arrays)}".strip(), DataWarning)
            continue
        array = graph.arrays[name]
        if squeeze_shape(values.shape) != squeeze_shape(array.refs.shape):
            actual, expected = describe_shape(values.shape), describe_shape(array.refs.shape)
            cause = f"the initial value of `{name}` is {actual}, but `{name}` is {expected}"
            raise _build_error(graph, array, 0, cause)
        initial_values |= _validate_array(graph, array, values.ravel())
    return initial_values


def _validate_array(graph: Graph, array: Array, values: np.ndarray) -> dict[int, float]:
    dag, refs = graph.dag, array.refs.ravel()
    # An initial value that equals the constant value of its element is ignored.
    elements = find_nonzero(
        ~np.isnan(values) & (refs != NOT_A_NUMBER) & (decode_constants(refs) != values)
    )
    refs, values = refs[elements], values[elements]
    low, high = dag.get_bounds(refs)
    for is_invalid, template in (
        (dag.get_codes(refs) != VARIABLE, "but it is observed or computed, so it takes none"),
        (~np.isfinite(values), "which is not finite"),
        ((values < low) | (values > high), "outside its range of {:g} to {:g}"),
        (dag.are_integer(refs) & (values != np.floor(values)), "but it must be an integer"),
    ):
        for k in find_nonzero(is_invalid):
            cause = f"`{array.format_label(elements[k])}` has the initial value {values[k]:g}, "
            cause += template.format(low[k], high[k])
            fix = "Change it, or make it NA to have a start chosen."
            raise _build_error(graph, array, elements[k], cause, fix)
    _validate_geometry(graph, array, dict(zip(elements.tolist(), values.tolist(), strict=True)))
    return dict(zip(refs.tolist(), values.tolist(), strict=True))


def _validate_geometry(graph: Graph, array: Array, values_by_element: dict[int, float]) -> None:
    """Raise unless each simplex or matrix is complete. As in JAGS, a simplex need not sum to 1."""
    for factor in graph.factors:
        geometry = factor.distribution.spec.geometry
        if factor.array is not array or geometry == "free":
            continue
        for node, elements in enumerate(factor.elements):
            if not values_by_element.keys() & set(elements.ravel().tolist()):
                continue
            x = np.vectorize(values_by_element.get)(elements, factor.x.values[node])
            is_symmetric = geometry in ("positive_definite", "correlation")
            if np.isnan(x).any() or (is_symmetric and not np.allclose(x, x.T)):
                requirement = "complete and symmetric" if is_symmetric else "complete"
                cause = f"the initial value of `{factor.format_label(node)}` must be {requirement}"
                raise _build_error(graph, array, elements.flat[0], cause)


def _build_error(graph: Graph, array: Array, element: int, cause: str, fix: str = "") -> DataError:
    relation = graph.find_relation(array, element) or next(
        (r for r in graph.relations if r.name == array.name), None
    )
    return DataError(cause, relation.position if relation else None, fix)
