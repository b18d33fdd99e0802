"""Cells of a spike-and-slab design that depend on missing data.

A step writes their current values to the chain's copy of the design, runs the step for a complete
design, and then updates each missing value v that nothing but one cell reads. If the predictor ηᵢ
changes by a·δ when v changes by δ, the log likelihood changes by
    aδ·scoreᵢ − (aδ)²·wᵢ/2.
So v has a normal conditional under a normal prior. Under any other prior, a draw from that prior is
a Metropolis proposal, which is always accepted while the column is excluded.

Between steps, the chain's predictor has no terms for these cells, so that other kernels can update
the other missing values.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.ir.expr import Expr
from jagslite.jit.compilation import BoundFunction, jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, call_address, offset_pointer
from jagslite.jit.random_streams import derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.kernel import KernelContext
from jagslite.mcmc.spike_slab_state import Regression, get_coefficient


class Cells(NamedTuple):
    """`values[k]` is added to the design at the observation `rows[k]` of the slab `columns[k]`."""

    rows: Ints
    columns: Ints
    values: Expr

    def fill_with_means(self, design: Floats) -> Floats:
        """Return `design`, (coefficient, row), with each cell set to the mean of the others."""
        if not len(self.rows):
            return design
        filled = design.copy()
        filled[self.columns, self.rows] = 0
        counts = design.shape[1] - np.bincount(self.columns, minlength=len(design))
        means = filled.sum(axis=1) / np.maximum(counts, 1)
        filled[self.columns, self.rows] = means[self.columns]
        return filled


class _Layout(NamedTuple):
    cell_count: int
    rows: Ints
    columns: Ints
    # The missing values that this step draws. Those with normal priors come first.
    drawn_count: int
    normal_count: int
    state_indices: Ints
    cell_indices: Ints
    slopes: Floats  # of the cell in the value
    # Indices into the program's outputs, which are distinct nodes.
    value_outputs: Ints  # of each cell
    prior_outputs: Ints  # each normal prior's mean, or another prior's draw
    precision_outputs: Ints


class Imputation(NamedTuple):
    layout: _Layout
    program: Program
    rng_stream_id: int

    def wrap_step(
        self, step: BoundFunction, regression: Regression, context: KernelContext
    ) -> BoundFunction:
        """Return `step` of `regression`, which must own its `columns`, with the imputation."""
        registers, layout = context.get_registers(self.program), self.layout
        wrapped = _step_with_imputation.bind(
            context.chain.buffer,
            self.rng_stream_id,
            registers.prologue,
            registers.outputs,
            layout,
            regression.design.columns[layout.columns, layout.rows],
            regression,
            *step.addresses,
        )
        wrapped.arguments.values.append(step)  # keeps its arguments alive
        return wrapped


def build_imputation(
    cells: Cells,
    cell_indices: Ints,
    slopes: Floats,
    normal: Sequence[tuple[Expr, ...]],
    others: Sequence[tuple[Expr, ...]],
) -> Imputation:
    """Return the imputation that draws the variables of `normal`, and then those of `others`.

    Their items are (variables, mean, precision) and (variables, prior draw). The variables enter
    the cells at `cell_indices`, with `slopes`.
    """
    dag = cells.values.dag

    def concatenate_refs(priors: Sequence[tuple[Expr, ...]], index: int) -> Ints:
        parts = (prior[index].broadcast_to(prior[0].shape).refs for prior in priors)
        return np.concatenate([cell_indices[:0], *parts])

    variables, priors = (concatenate_refs([*normal, *others], index) for index in range(2))
    precisions = concatenate_refs(normal, 2)
    outputs, indices = np.unique(
        np.concatenate([cells.values.refs, priors, precisions]), return_inverse=True
    )
    layout = _Layout(
        len(cells.rows),
        cells.rows,
        cells.columns,
        len(variables),
        len(precisions),
        dag.get_state_indices(variables),
        cell_indices,
        slopes,
        *np.split(indices, np.cumsum([len(cells.rows), len(priors)])),
    )
    return Imputation(layout, Program(Expr(dag, outputs)), int(dag.allocate_stream_ids(1)[0]))


@native_function
def _step_with_imputation(
    context: Ints,
    rng_stream_id: int,
    routine: Ints,
    outputs: Floats,
    layout: _Layout,
    constants: Floats,
    regression: Regression,
    step_address: int,
    step_arguments: int,
) -> int:
    run_routine(routine)
    design = regression.design
    predictor = offset_pointer(regression.state, design.first_predictor_index)
    for k in range(layout.cell_count):
        i, j, value = layout.rows[k], layout.columns[k], outputs[layout.value_outputs[k]]
        design.columns[j * design.row_count + i] = constants[k] + value
        predictor[i] += value * get_coefficient(regression, j)
    status: int = call_address(step_address, (step_arguments,))
    for k in range(layout.cell_count):
        value = outputs[layout.value_outputs[k]]
        predictor[layout.rows[k]] -= value * get_coefficient(regression, layout.columns[k])
    _draw_missing_values(regression, layout, outputs, derive_rng(context, rng_stream_id))
    return status


@jit_helper(forceinline=True)
def _draw_missing_values(
    regression: Regression, layout: _Layout, outputs: Floats, rng: np.random.Generator
) -> None:
    for k in range(layout.drawn_count):
        cell, current = layout.cell_indices[k], regression.state[layout.state_indices[k]]
        i, slope = layout.rows[cell], layout.slopes[k]
        slope *= get_coefficient(regression, layout.columns[cell])
        score, curvature = slope * regression.scores[i], slope * slope * regression.weights[i]
        value = outputs[layout.prior_outputs[k]]
        if k < layout.normal_count:
            variance = 1.0 / (outputs[layout.precision_outputs[k]] + curvature)
            value += variance * (score + curvature * (current - value))
            value += math.sqrt(variance) * draw_standard_normal(rng)
        else:
            log_ratio = (value - current) * (score - 0.5 * curvature * (value - current))
            if not (log_ratio >= 0.0 or log_ratio > -rng.standard_exponential()):
                continue
        regression.state[layout.state_indices[k]] = value
        regression.scores[i] -= regression.weights[i] * slope * (value - current)
