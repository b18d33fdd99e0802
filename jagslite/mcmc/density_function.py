"""A log density as a compiled kernel evaluates it.

A kernel calls `load_position` once. For each evaluation it writes `inputs`, runs `body` or
`differentiate`, and reads `outputs`. It runs `store` to move the chain to the last evaluation.
"""

from typing import NamedTuple

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, cast_to_floats
from jagslite.jit.random_streams import STATE
from jagslite.mcmc.kernel import KernelContext


class DensityFunction(NamedTuple):
    """A `DensityProgram` that is bound to one chain."""

    context: Ints
    size: int  # the number of inputs
    state_indices: Ints  # of the inputs, in the chain's state
    inputs: Floats
    outputs: Floats  # the log density first, and the values that `store` writes last
    output_count: int
    gradient: Floats
    prologue: Ints  # computes all that does not depend on the inputs
    body: Ints  # computes the outputs
    differentiate: Ints  # computes the outputs and the gradient
    store: Ints


class DensityProgram(NamedTuple):
    """The target of a kernel. The same kernel samples another density if given another of these."""

    program: Program
    state_indices: Ints  # of the program's inputs, in the chain's state

    @property
    def size(self) -> int:
        return len(self.state_indices)

    def bind(self, context: KernelContext) -> DensityFunction:
        registers = context.get_registers(self.program)
        return DensityFunction(
            context=context.chain.buffer,
            size=self.size,
            state_indices=self.state_indices,
            inputs=registers.inputs,
            outputs=registers.outputs,
            output_count=len(registers.outputs),
            gradient=registers.gradient,
            prologue=registers.prologue,
            body=registers.body,
            differentiate=registers.differentiate,
            store=registers.store,
        )


@jit_helper
def load_position(density: DensityFunction, position: Floats) -> bool:
    """Run the prologue, and copy the chain's position to `position` and to the inputs.

    Returns whether `position` already held those values.
    """
    run_routine(density.prologue)
    state, is_unchanged = cast_to_floats(density.context[STATE]), True
    for i in range(density.size):
        is_unchanged &= position[i] == state[density.state_indices[i]]
        density.inputs[i] = position[i] = state[density.state_indices[i]]
    return is_unchanged


@jit_helper
def copy_values(source: Floats, destination: Floats, count: int) -> None:
    for i in range(count):
        destination[i] = source[i]
