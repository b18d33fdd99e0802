"""Exact integrals over a gamma, beta or Dirichlet node; see `planner.analysis.conjugacy`.

Quadrature cannot follow such a node in many dimensions if its shapes are far below 1.
"""

import numpy as np

from jagslite.ir.algebra import build_single_ref_rows, collect_linear_form
from jagslite.ir.expr import Expr
from jagslite.ir.refs import ONE
from jagslite.planner.analysis.conjugacy import FAMILIES

_GAMMA, _BETA, _DIRICHLET = FAMILIES[:3]


def integrate_conjugate_nodes(log_integrands: Expr, x: Expr, is_simplex: bool) -> Expr | None:
    """Return log ∫ exp(`log_integrands[i]`) dx[i], or None unless all are of one family.

    `x` is (row, element), and a row reads no other row's node.
    """
    dag, row_count = x.dag, len(x.refs)
    low, high = dag.get_bounds(x.refs)
    if is_simplex:
        family = _DIRICHLET
    elif x.shape[1] == 1 and not low.any() and ((high == 1).all() or np.isinf(high).all()):
        family, x = _BETA if high.max() == 1 else _GAMMA, x[:, 0]
    else:
        return None
    statistics, rows = family.statistics(x).refs, build_single_ref_rows(log_integrands.refs)
    form = collect_linear_form(dag, rows, row_count, dag.mark_descendants(x.refs.ravel()))
    if form is None or (form.first != ONE).any():
        return None
    dependent, independent = form.take(form.second != ONE), form.take(form.second == ONE)
    columns = np.full(len(dag), -1)
    columns[statistics] = np.arange(statistics.shape[1])
    if (columns[dependent.second] < 0).any():
        return None
    cells = dependent.row * statistics.shape[1] + columns[dependent.second]
    eta = dependent.sum_coefficients(dag, cells, statistics.size).reshape(row_count, -1)
    assert family.log_integral
    log_integrals = family.log_integral(*family.parameters(eta, x))
    return log_integrals + independent.sum_coefficients(dag, independent.row, row_count)
