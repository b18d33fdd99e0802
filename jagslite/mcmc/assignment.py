"""The kernel that assigns the values of expressions to variables: x ← f(state).

If f is a draw from the full conditional p(x | all other variables), this is a Gibbs update
(Geman and Geman 1984; Gelfand and Smith 1990).
"""

from typing import NamedTuple

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.ir.expr import Expr
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Ints
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionKernel


class AssignmentKernel(NamedTuple):
    program: Program
    runs_at_start: bool

    def init_state(self, context: KernelContext) -> KernelState:
        registers = context.get_registers(self.program)
        step = _assign_values.bind(registers.prologue, registers.store)
        return KernelState([step], initialize=step if self.runs_at_start else None)


def build_assignment_kernel(
    variables: Ints, values: Expr, runs_at_start: bool = False
) -> TransitionKernel:
    """Return the kernel `variables ← values`. With `runs_at_start`, it also initialises them."""
    return AssignmentKernel(Program(values, stores=variables), runs_at_start)


@native_function
def _assign_values(prologue: Ints, store: Ints) -> int:
    run_routine(prologue)
    run_routine(store)
    return 0
