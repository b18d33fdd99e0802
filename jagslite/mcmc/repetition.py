"""A cycle of kernels that runs several times in each iteration, with new random streams each time.

If the cycle K leaves π invariant, so does Kⁿ.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jagslite.jit.compilation import BoundFunction, native_function
from jagslite.jit.pointers import Ints
from jagslite.jit.random_streams import KEY, mix_bits
from jagslite.mcmc.composite import StepTable, build_cycle, build_step_table, run_steps
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionKernel, allocate_scalar


class RepeatedKernel(NamedTuple):
    kernels: Sequence[TransitionKernel]
    repetition_count: int

    def init_state(self, context: KernelContext) -> KernelState:
        states = {f"kernel{k}": kernel.init_state(context) for k, kernel in enumerate(self.kernels)}
        step = bind_repetition(context, build_cycle(states), allocate_scalar(self.repetition_count))
        return KernelState([step], children=states)


def bind_repetition(context: KernelContext, state: KernelState, count: Ints) -> BoundFunction:
    """Return the step that runs `state` `count[0]` times. The steps of `state` must outlive it."""
    return _repeat_steps.bind(context.chain.buffer, count, build_step_table(state))


@native_function
def _repeat_steps(context: Ints, repetition_count: Ints, steps: StepTable) -> int:
    key = context[KEY]
    for index in range(repetition_count[0]):
        # Not derived from the previous repetition's key, which a nested kernel would derive too.
        context[KEY] = mix_bits(~key + index)
        run_steps(steps)
    context[KEY] = key
    return 0
