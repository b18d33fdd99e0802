"""Evaluate nodes of an expression graph at each of a set of draws of its variables."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program, Registers
from jagslite.ir.expr import Expr
from jagslite.ir.refs import NOT_A_NUMBER
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.jit.random_streams import ITERATION, ChainContext
from jagslite.mcmc.density_function import copy_values
from jagslite.results import draw_storage
from jagslite.runtime.monitors import MonitorSpec, check_memory_limit
from jagslite.runtime.scheduler import ChainScheduler

_KEY_SALT = 0x5DEE_CE66_D1CE_4E5B  # separates these random streams from those of the chains


class Posterior(Protocol):
    """A source of posterior draws."""

    iterations: range

    @property
    def keys(self) -> list[int]:
        """The random key of each chain."""

    def read_draws(self, variables: Ints) -> Floats:
        """Return the draws of `variables`, as (chain, draw, variable)."""


@native_function
def _evaluate_rows(
    context: Ints,
    state: Floats,
    state_indices: Ints,
    variable_count: int,
    draws: Floats,
    start_row: int,
    stop_row: int,
    routine: Ints,
    outputs: Floats,
    output_count: int,
    results: Floats,
) -> int:
    for row in range(start_row, stop_row):
        context[ITERATION] = row
        for k in range(variable_count):
            state[state_indices[k]] = draws[row * variable_count + k]
        run_routine(routine)
        copy_values(outputs, offset_pointer(results, row * output_count), output_count)
    return 0


def find_inputs(x: Expr) -> Ints:
    """Return the variables that `x` depends on."""
    return np.asarray(x.dag.variables[x.dag.mark_ancestors(x.refs)[x.dag.variables]])


def check_result_size(specs: Mapping[str, MonitorSpec], posterior: Posterior) -> None:
    """Raise `LimitError` if one value of `specs` for each draw exceeds the memory limit."""
    check_memory_limit(specs, len(posterior.keys) * len(posterior.iterations))


def evaluate_draws(x: Expr, variables: Ints, draws: Floats, keys: Sequence[int]) -> Floats:
    """Return the flat `x` as (chain, draw, element), given `draws` as (chain, draw, variable).

    This adds nodes to `x.dag`, so no other thread may use that graph.
    """
    dag, draws = x.dag, np.ascontiguousarray(draws)
    program = Program(Expr(dag, np.append(x.refs, NOT_A_NUMBER)))
    state_indices = dag.get_state_indices(variables)
    results = draw_storage.allocate_draws((*draws.shape[:2], x.refs.size), draws)
    block_length = draw_storage.count_block_draws(draws, results)
    contexts = [ChainContext(np.full(len(dag.variables), np.nan), key ^ _KEY_SALT) for key in keys]
    registers = [Registers(program, context) for context in contexts]
    _ = _evaluate_rows.address  # compiles before the worker threads start

    def evaluate_chunk(chain: int, start: int, count: int) -> None:
        context = contexts[chain]
        inputs = context.buffer, context.state, state_indices, len(state_indices), draws[chain]
        outputs = registers[chain].prologue, registers[chain].outputs, x.refs.size
        for first in range(start, start + count, block_length):
            stop = min(first + block_length, start + count)
            _evaluate_rows(*inputs, first, stop, *outputs, results[chain])
            draw_storage.release_pages(draws, results)

    scheduler = ChainScheduler(None, None)
    scheduler.run_chains("computing", len(keys), draws.shape[1], evaluate_chunk)
    if scheduler.interrupted:
        raise KeyboardInterrupt
    return results
