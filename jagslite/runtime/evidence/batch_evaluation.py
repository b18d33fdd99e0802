"""Evaluation of a program, and of its gradient, at each row of a matrix."""

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program, Registers
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.density_function import copy_values


@native_function
def _run_rows(
    routine: Ints,
    row_count: int,
    points: Floats,
    inputs: Floats,
    input_count: int,
    outputs: Floats,
    results: Floats,
    output_count: int,
    gradient: Floats,
    gradients: Floats,
    gradient_size: int,
) -> int:
    for row in range(row_count):
        copy_values(offset_pointer(points, row * input_count), inputs, input_count)
        run_routine(routine)
        copy_values(outputs, offset_pointer(results, row * output_count), output_count)
        copy_values(gradient, offset_pointer(gradients, row * gradient_size), gradient_size)
    return 0


class BatchProgram:
    """`program` as a function of its inputs. It reads any other variable from `context`."""

    def __init__(self, program: Program, context: ChainContext) -> None:
        self.registers = Registers(program, context)

    @staticmethod
    def from_expression(x: Expr, inputs: Ints) -> "BatchProgram":
        return BatchProgram(Program(x, inputs), ChainContext(np.zeros(len(x.dag.variables)), 0))

    @staticmethod
    def from_terms(terms: Terms, inputs: Ints) -> "BatchProgram":
        return BatchProgram.from_expression(terms.build_sum() + terms.offset, inputs)

    def evaluate(self, points: Floats, output_count: int | None = None) -> Floats:
        """Return the first `output_count` outputs, or all, as (row, output)."""
        count = len(self.registers.outputs) if output_count is None else output_count
        return self._run(self.registers.body, points, count, 0)[0]

    def differentiate(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the first output and its gradient at each row of `points`."""
        values, gradients = self._run(self.registers.differentiate, points, 1, points.shape[1])
        return values[:, 0], gradients

    def _run(
        self, routine: Ints, points: Floats, output_count: int, gradient_size: int
    ) -> tuple[Floats, Floats]:
        registers, points = self.registers, np.ascontiguousarray(points, float)
        assert points.shape[1] == len(registers.inputs)
        results, gradients = (np.empty((len(points), n)) for n in (output_count, gradient_size))
        registers.run(registers.prologue)
        _run_rows(
            *(routine, len(points), points, registers.inputs, points.shape[1]),
            *(registers.outputs, results, output_count),
            *(registers.gradient, gradients, gradient_size),
        )
        return results, gradients
