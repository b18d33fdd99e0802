"""Kernels composed of other kernels (Tierney 1994, "Markov chains for exploring posterior
distributions", section 2.4).

If K₁, …, Kₙ each leave π invariant, so does the cycle K₁K₂⋯Kₙ. So does a kernel that applies K in
the iterations that are multiples of a period, and the identity in the others.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import BoundFunction, jit_helper, native_function
from jagslite.jit.pointers import Ints, call_address
from jagslite.jit.random_streams import ITERATION
from jagslite.mcmc.kernel import KernelContext, KernelState, allocate_scalar


class StepTable(NamedTuple):
    """The steps of a kernel state, in the form in which compiled code calls them."""

    step_count: int
    addresses: Ints  # (step, function or arguments)


def build_step_table(state: KernelState) -> StepTable:
    """Compile the steps of `state`, which must outlive the result."""
    return StepTable(len(state.steps), np.array([step.addresses for step in state.steps], np.int64))


@jit_helper(forceinline=True)
def run_steps(table: StepTable) -> None:
    for k in range(table.step_count):
        call_address(table.addresses[2 * k], (table.addresses[2 * k + 1],))


def build_cycle(children: Mapping[str, KernelState]) -> KernelState:
    """Return the state that runs `children` in order."""
    steps = [step for child in children.values() for step in child.steps]
    return KernelState(steps, children=children)


class PeriodicParameters(NamedTuple):
    period: Ints  # in iterations; 0 disables the kernel


class PeriodicState(KernelState):
    """Runs `child` in the iterations that are multiples of `parameters.period`."""

    parameters: PeriodicParameters

    def __init__(self, context: KernelContext, child: KernelState, period: int) -> None:
        parameters = PeriodicParameters(allocate_scalar(period))
        self.child_steps = build_step_table(child)
        step = _step_periodically.bind(context.chain.buffer, parameters, self.child_steps)
        super().__init__([step], parameters=parameters, children={"kernel": child})


class DeferredStep:
    """A step that does nothing until it is set, so that only a chain that needs it compiles it."""

    def __init__(self, context: KernelContext) -> None:
        self._schedule = PeriodicParameters(allocate_scalar(0))
        self._table = StepTable(1, np.zeros(2, np.int64))
        self.step = _step_periodically.bind(context.chain.buffer, self._schedule, self._table)

    def set_target(self, target: BoundFunction) -> None:
        self._target, self._table.addresses[:] = target, target.addresses
        self._schedule.period[0] = 1


@jit_helper(forceinline=True)
def is_scheduled(context: Ints, parameters: PeriodicParameters) -> bool:
    return bool(parameters.period[0] != 0 and context[ITERATION] % parameters.period[0] == 0)


@native_function
def _step_periodically(context: Ints, parameters: PeriodicParameters, steps: StepTable) -> int:
    if is_scheduled(context, parameters):
        run_steps(steps)
    return 0
