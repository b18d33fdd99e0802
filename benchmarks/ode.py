"""Time log densities that solve differential equations, beside NumPy and SciPy.

The SciPy version uses `odeint` (LSODA), at the same relative tolerance.
Times are CPU times. The last column compares the two log densities.
"""

import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import odeint

from benchmarks.measuring import format_number, print_heading, print_row
from jagslite.codegen.program import Program, Registers
from jagslite.data import load
from jagslite.dialects.detection import read_model
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Floats
from jagslite.jit.random_streams import ChainContext
from jagslite.language import parse_text

TOLERANCE = 1e-6
PRECISION = 100.0  # of the logarithms of the observations


class Problem(NamedTuple):
    name: str
    equations: str
    derivative: Callable[..., Any]
    initial_values: list[float]
    times: Floats
    parameters: list[float]


PROBLEMS = (
    Problem(
        "predator and prey",
        "D(C[1], t) <- C[1] * (p[1] - p[2] * C[2])  D(C[2], t) <- -C[2] * (p[3] - p[4] * C[1])",
        lambda y, t, a, b, c, d: (y[0] * (a - b * y[1]), -y[1] * (c - d * y[0])),
        [0.1, 0.1],
        np.linspace(0.2, 10, 50),
        [1, 1, 1, 1],
    ),
    Problem(
        "epidemic",
        "D(C[1], t) <- -p[1] * C[1] * C[2]  D(C[2], t) <- (p[1] * C[1] - p[2]) * C[2]",
        lambda y, t, a, b: (-a * y[0] * y[1], (a * y[0] - b) * y[1]),
        [0.999, 0.001],
        np.arange(1.0, 61),
        [0.5, 0.2],
    ),
    Problem(
        "Robertson (stiff)",
        """D(C[1], t) <- -p[1] * C[1] + p[2] * C[2] * C[3]
        D(C[2], t) <- p[1] * C[1] - p[2] * C[2] * C[3] - p[3] * C[2] * C[2]
        D(C[3], t) <- p[3] * C[2] * C[2]""",
        lambda y, t, a, b, c: (
            -a * y[0] + b * y[1] * y[2],
            a * y[0] - b * y[1] * y[2] - c * y[1] ** 2,
            c * y[1] ** 2,
        ),
        [1, 0, 0],
        10.0 ** np.arange(-1, 6),
        [0.04, 1e4, 3e7],
    ),
)


def solve_with_scipy(problem: Problem) -> Floats:
    times, parameters = np.append(0, problem.times), tuple(problem.parameters)
    options = {"rtol": TOLERANCE, "atol": 1e-14, "mxstep": 100_000}
    return odeint(problem.derivative, problem.initial_values, times, parameters, **options)[1:]


def compute_scipy_log_density(problem: Problem, y: Floats) -> float:
    residuals = y - np.log(solve_with_scipy(problem))
    return float(
        0.5 * (y.size * np.log(PRECISION / (2 * np.pi)) - PRECISION * (residuals**2).sum())
    )


def build_log_density(problem: Problem, y: Floats) -> Registers:
    text = f"""model {{
      x <- ode.solution(initial[], times[], D(C[], t), 0, {TOLERANCE})
      {problem.equations}
      for (k in 1:{len(problem.parameters)}) {{ p[k] ~ dlnorm(0, 1) }}
      for (i in 1:{y.shape[0]}) {{ for (k in 1:{y.shape[1]}) {{
        terms[i, k] <- logdensity.norm(y[i, k], log(x[i, k]), {PRECISION})
      }} }}
      total <- sum(terms)
    }}"""
    data = load({"initial": problem.initial_values, "times": problem.times, "y": y})
    graph = read_model(parse_text(text), data, "auto", 0).graph
    program = Program(Expr(graph.dag, graph.arrays["total"].refs), graph.arrays["p"].refs, True)
    registers = Registers(program, ChainContext(np.zeros(len(graph.dag.variables)), 0))
    registers.inputs[:] = problem.parameters
    registers.run(registers.prologue, registers.body)
    return registers


def measure_microseconds(action: Callable[[], object]) -> float:
    return 1e6 * min(timeit.repeat(action, timer=time.process_time, number=20, repeat=5)) / 20


def compare_problem(problem: Problem) -> list[str]:
    y = np.random.default_rng(0).normal(np.log(solve_with_scipy(problem)), PRECISION**-0.5)
    registers = build_log_density(problem, y)
    value_time = measure_microseconds(lambda: registers.run(registers.body))
    gradient_time = measure_microseconds(lambda: registers.run(registers.differentiate))
    scipy_time = measure_microseconds(lambda: compute_scipy_log_density(problem, y))
    difference = abs(registers.outputs[0] - compute_scipy_log_density(problem, y))
    figures = value_time, gradient_time, scipy_time, scipy_time / value_time
    return [problem.name, *map(format_number, figures), f"{difference:.1e}"]


def main() -> None:
    print_heading("model", "jagslite, µs", "with gradient, µs", "SciPy, µs", "ratio", "difference")
    for problem in PROBLEMS:
        print_row(compare_problem(problem))


if __name__ == "__main__":
    main()
