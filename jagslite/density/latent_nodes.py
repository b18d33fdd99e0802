"""Look-ups from variables of the expression graph to the latent nodes that hold them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import find_unique
from jagslite.ir.small_arrays import find_nonzero, has_any
from jagslite.jit.pointers import Ints, Mask

# Symmetric about their first parameter. With `dlnorm`, that holds for the logarithm.
SYMMETRIC_FAMILIES = frozenset({"dnorm", "dt", "dlogis", "ddexp", "dmnorm", "dmnorm.vcov", "dmt"})
LOCATION_FAMILIES = SYMMETRIC_FAMILIES | {"dlnorm"}


@dataclass(frozen=True)
class LatentNodes:
    """The stochastic nodes that have no data but have an observed descendant."""

    dag: ExpressionGraph
    factors: list[Factor]

    def select_factors(self, variables: Ints) -> Iterator[Factor]:
        """Yield each factor, restricted to the nodes that hold any of `variables`."""
        selected = self.dag.build_mask(variables)
        for factor in self.factors:
            holds = gather_mask(selected, factor.x.refs)
            if has_any(holds):
                if holds.ndim > 1:
                    holds = np.asarray(holds.reshape(len(factor), -1).any(axis=1))
                yield factor.take(find_nonzero(holds))

    def split_by_relation(self, variables: Ints) -> list[Ints]:
        """Return `variables` as one sorted array for each relation that defines any of them."""
        selected = self.dag.build_mask(variables)
        by_relation: dict[int, list[Ints]] = {}
        for factor in self.factors:
            refs = factor.x.refs[gather_mask(selected, factor.x.refs)]
            by_relation.setdefault(factor.relation.index, []).append(refs)
        arrays = (find_unique(np.concatenate(parts)) for parts in by_relation.values())
        return [array for array in arrays if len(array)]

    def mark_eliminated(self, chain_variables: Ints) -> Mask:
        """Mark the nodes that have no current value: they read a variable outside the chain."""
        return self.dag.mark_descendants(
            self.dag.exclude_nodes(self.dag.variables, chain_variables)
        )

    def find_jointly_constrained(self, variables: Ints) -> Ints:
        """Return every element of each simplex or matrix that holds any of `variables`."""
        factors = [f for f in self.factors if f.distribution.spec.geometry != "free"]
        if not factors:
            return NO_NODES
        selected = LatentNodes(self.dag, factors).select_factors(variables)
        return np.concatenate([NO_NODES, *(f.x.refs[f.x.is_symbolic] for f in selected)])


def split_simplexes_by_length(factor: Factor) -> list[Expr]:
    """Return the simplexes of `factor` without structural zeros, one batch for each length."""
    is_symbolic = factor.x.is_symbolic
    lengths = is_symbolic.sum(axis=1)
    return [
        factor.x[is_symbolic & (lengths == length)[:, None]].reshape(-1, length)
        for length in np.unique(lengths).tolist()
    ]
