"""Draws from a prior that is restricted to a region, as by `dconstraint`, or written with a trick.

The prior is p(θ) · 1[θ in A] / Pr(A). Rejection sampling gives exact draws of the variables that
the constraints depend on. All other nodes are then drawn forward from those. The zeros and ones
tricks give weights that may be tiny everywhere, so their variables are drawn by thinned MCMC.
"""

from typing import NamedTuple

import numpy as np

from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.graph.joint import build_censoring_constraints
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Floats, Ints
from jagslite.runtime.compiled_model import ModelSpec
from jagslite.runtime.evaluation.draw_evaluation import evaluate_draws, find_inputs
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evidence.chains import ModelVariant, PosteriorSampler
from jagslite.runtime.evidence.priors import find_prior_constraints, find_prior_tricks, remove_data

_MAX_VALUE_COUNT = 50_000_000  # of all proposals
_BATCH_VALUE_COUNT = 1_000_000
_THINNING_INTERVAL = 5
# The chains of an improper prior exceed this magnitude within so many draws after warm-up.
_MAX_PROPER_MAGNITUDE, _PROBE_DRAW_COUNT = 1e12, 4000


class ConstrainedPrior(NamedTuple):
    """The `constraints` on a prior, and the `variables` among their ancestors."""

    constraints: list[Factor]
    variables: Ints
    priors: list[Factor]  # of `variables`
    log_indicator: Expr  # finite if every constraint holds
    has_tricks: bool

    @property
    def can_draw(self) -> bool:
        return all(factor.distribution.spec.can_draw for factor in self.priors)

    def is_proper(self, model: FittedModel, keys: list[int]) -> bool:
        """Return whether the prior can be drawn from. A trick may make a flat prior proper."""
        if self.can_draw or not self.has_tricks:
            return self.can_draw
        try:
            self._warm_up_chains(model, keys)
        except ModelError:
            return False
        return True

    def sample_variables(
        self, model: FittedModel, keys: list[int], draw_count: int, min_count: int
    ) -> Floats:
        """Return `draw_count` draws as (chain, draw, variable), or at least `min_count`."""
        if not self.has_tricks:
            return self._sample_by_rejection(keys, draw_count, min_count)
        count, sampler = len(keys) * draw_count, self._warm_up_chains(model, keys)
        batches = [
            sampler.sample_draws(self.variables, count).reshape(-1, len(self.variables))[:count]
            for _ in range(_THINNING_INTERVAL)
        ]
        rows = np.concatenate([batch[::_THINNING_INTERVAL] for batch in batches])
        return rows[:count].reshape(len(keys), draw_count, -1)

    def _warm_up_chains(self, model: FittedModel, keys: list[int]) -> PosteriorSampler:
        """Return chains of `model` without its data, or raise `ModelError` if that is improper."""
        spec = ModelSpec(model.tree.text, model.data, None, model.key)
        prior = ModelVariant(model.tree, spec, lambda g: remove_data(g, find_prior_constraints(g)))
        rng = np.random.default_rng([key % 2**64 for key in keys])
        sampler = PosteriorSampler.warm_up(prior.compile(), rng)
        if not self.can_draw:
            magnitudes = np.abs(sampler.sample_draws(self.variables, _PROBE_DRAW_COUNT))
            if not (magnitudes < _MAX_PROPER_MAGNITUDE).all():
                raise self._build_error("the prior is improper")
        return sampler

    def _sample_by_rejection(self, keys: list[int], draw_count: int, min_count: int) -> Floats:
        if not self.can_draw:
            raise self._build_error("it depends on an improper prior")
        dag = self.log_indicator.dag
        nodes, definitions = [], []
        for factor in self.priors:
            is_drawn = np.isin(factor.x.refs, self.variables)
            nodes.append(factor.x.refs[is_drawn])
            draws = factor.distribution.draw(len(factor))
            definitions.append(draws.refs.reshape(is_drawn.shape)[is_drawn])
        refs = np.append(self.variables, self.log_indicator.refs)
        x = Expr(dag, dag.substitute(refs, np.concatenate(nodes), np.concatenate(definitions)))
        max_batch_size = max(_BATCH_VALUE_COUNT // (len(keys) * len(refs)), 1)
        batch_size, proposal_count = min(4 * draw_count, max_batch_size), 0
        accepted = [np.empty((0, len(self.variables)))]
        rng = np.random.default_rng([key % 2**64 for key in keys])
        while sum(map(len, accepted)) < len(keys) * draw_count:
            if proposal_count * len(refs) >= _MAX_VALUE_COUNT:
                break
            inputs = np.empty((len(keys), batch_size, 0))
            batch_keys = rng.integers(2**63, size=len(keys)).tolist()
            rows = evaluate_draws(x, NO_NODES, inputs, batch_keys).reshape(-1, len(refs))
            accepted.append(rows[np.isfinite(rows[:, -1]), :-1])
            proposal_count += len(rows)
            batch_size = min(4 * batch_size, max_batch_size)
        rows = np.concatenate(accepted)
        count = min(len(rows) // len(keys), draw_count)
        if count < min_count:
            raise self._build_error(f"only {len(rows):,} of {proposal_count:,} draws satisfy it")
        return rows[: len(keys) * count].reshape(len(keys), count, -1)

    def _build_error(self, reason: str) -> ModelError:
        factor = self.constraints[0]
        return ModelError(
            f"the prior cannot be drawn forward under the constraint on `{factor.array.name}`: "
            f"{reason}",
            factor.relation.position,
            "To draw from the prior, use `jagslite.sample` without the responses in the data.",
        )


def find_constrained_prior(graph: Graph) -> ConstrainedPrior | None:
    """Return the constrained part of the prior of `graph`, if it has one."""
    constraints = find_prior_constraints(graph)
    terms = []
    for factor in constraints:
        if factor.censoring_bounds:
            terms += [term for _, term in build_censoring_constraints(factor)]
        else:
            terms.append(factor.distribution.log_density(factor.x))
    if not terms:
        return None
    log_indicator = concatenate(terms).sum()
    variables, previous_count = find_inputs(log_indicator), 0
    priors: list[Factor] = []
    while previous_count < (previous_count := len(variables)):
        priors = []
        for factor in graph.factors:
            is_required = np.isin(factor.x.refs, variables).reshape(len(factor), -1).any(axis=1)
            if is_required.any():
                priors.append(factor.take(np.flatnonzero(is_required)))
        refs = [x.refs.ravel() for f in priors for x in (f.x, *f.get_parents())]
        variables = find_inputs(Expr(graph.dag, np.concatenate([variables, *refs])))
    if not priors:
        return None
    has_tricks = bool(find_prior_tricks(graph))
    return ConstrainedPrior(constraints, variables, priors, log_indicator, has_tricks)
