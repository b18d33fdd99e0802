"""The plan for a model with `cut`: a plan for each stage, given the values of the earlier stages.

A stage never sees the density of a later one. The first stage makes one transition in each
iteration. A later stage is drawn exactly if its rules eliminate every variable, and otherwise runs
to convergence in a `CutKernel`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jagslite.codegen.program import Program
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.jit.pointers import Ints
from jagslite.mcmc.assignment import AssignmentKernel, build_assignment_kernel
from jagslite.mcmc.cut import CutKernel
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.planner.analysis.coordinates import find_transforms
from jagslite.planner.analysis.cuts import split_stages
from jagslite.planner.state import ConditionalDraw, PlannerState

StagePlanner = Callable[[PlannerState], PlannerState]


def build_cut_plan(
    state: PlannerState, plan_first_stage: StagePlanner, plan_later_stage: StagePlanner
) -> PlannerState:
    """Return the final planner state, given the initial `state` of the entire model.

    The rules of `plan_later_stage` must allow chain variables that they do not update.
    """
    dag, stages = state.dag, split_stages(state.joint)
    state = replace(
        state,
        terms=state.terms.take(NO_NODES),
        chain_variables=NO_NODES,
        unassigned_variables=NO_NODES,
    )
    for index, joint in enumerate(stages):
        stage = PlannerState.from_joint(joint)
        variables = stage.chain_variables
        stage = replace(stage, conditional_draws=()).add_auxiliary_variables(state.chain_variables)
        if index == 0:
            stage = plan_first_stage(stage)
        else:
            # The draws precede the rules, which narrow the bounds that simplify expressions.
            prior_draws = _build_prior_draws(joint)
            stage = _repeat_kernels(plan_later_stage(stage), variables, prior_draws)
        if stage.conditional_draws and index < len(stages) - 1:
            # Later stages and the monitors must read the same values of the eliminated variables.
            eliminated = np.concatenate([nodes for nodes, _ in stage.conditional_draws])
            stage = stage.append_kernels(_build_draw_kernel(dag, stage.conditional_draws))
            stage = stage.add_auxiliary_variables(
                dag.exclude_nodes(eliminated, stage.chain_variables)
            )
            stage = replace(stage, conditional_draws=())
        state = replace(
            state.append_kernels(*stage.kernels),
            terms=state.terms + stage.terms,
            chain_variables=np.sort(stage.chain_variables),
            conditional_draws=(*state.conditional_draws, *stage.conditional_draws),
            assignments=(*state.assignments, *stage.assignments),
            outcomes=(*state.outcomes, *stage.outcomes),
        )
    return state


def _build_prior_draws(joint: Joint) -> tuple[ConditionalDraw, ...]:
    """Return the latent variables with a proper prior, and their draws given their parents."""
    draws = []
    for factor in joint.latent:
        if factor.distribution.spec.draw:
            is_symbolic = factor.x.is_symbolic
            values = factor.distribution.draw(len(factor)).refs.reshape(is_symbolic.shape)
            draws.append((factor.x.refs[is_symbolic], values[is_symbolic]))
    return tuple(draws)


def _build_draw_kernel(
    dag: ExpressionGraph, draws: tuple[ConditionalDraw, ...]
) -> TransitionKernel:
    variables, values = map(np.concatenate, zip(*draws, strict=True))
    return build_assignment_kernel(
        variables, Expr(dag, dag.substitute(variables, variables, values))
    )


def _repeat_kernels(
    stage: PlannerState, variables: Ints, prior_draws: tuple[ConditionalDraw, ...]
) -> PlannerState:
    """Return `stage`, whose own `variables` are below a cut, with its kernels in a `CutKernel`."""
    dag, explanation = stage.dag, " for each value of the `cut`"
    variables = np.intersect1d(variables, stage.chain_variables)
    if stage.kernels:
        explanation = "; their part of the model is run to convergence for each value of the `cut`"
        redraw = [_build_draw_kernel(dag, prior_draws)] if prior_draws else []
        transforms = list(find_transforms(stage.kernels))
        redraw += [build_assignment_kernel(each.u, each.inverse) for each in transforms]
        names = dict.fromkeys(f"`{f.array.name}`" for f in stage.latent.select_factors(variables))
        log_density = stage.terms.build_sum()
        for transform in transforms:  # a draw outside the narrowed bounds has no coordinates
            log_density += Expr(dag, transform.u).sum()
        kernel = CutKernel(
            [
                AssignmentKernel(x.build_constraining_program(), False)
                for x in transforms
                if x.noncentering
            ],
            stage.kernels,
            redraw,
            Program(log_density),
            dag.get_state_indices(variables),
            ", ".join(names),
        )
        stage = replace(stage, kernels=(kernel,))
    assignments = [replace(each, reason=each.reason + explanation) for each in stage.assignments]
    return replace(stage, assignments=tuple(assignments))
