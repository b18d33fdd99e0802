"""Repeated kernels must draw new random numbers in every repetition."""

import numpy as np

from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.jit.random_streams import ChainContext
from jagslite.library import random_variates
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.kernel import KernelContext
from jagslite.mcmc.repetition import RepeatedKernel


def test_nested_repetitions_have_independent_streams():
    """A sum of 5 × 5 independent standard normal steps has variance 25."""
    dag, size = ExpressionGraph(), 4000
    x = Expr(dag, dag.add_variables(size))
    steps = random_variates.normal(dag.allocate_stream_ids(size), x.wrap_operand(0.0), 1.0)
    random_walk = build_assignment_kernel(x.refs, x + steps)
    context = KernelContext(ChainContext(np.zeros(size), 1))
    state = RepeatedKernel([RepeatedKernel([random_walk], 5)], 5).init_state(context)
    state.steps[0]()
    assert abs(context.chain.state.var() / 25 - 1) < 4 * np.sqrt(2 / size)
