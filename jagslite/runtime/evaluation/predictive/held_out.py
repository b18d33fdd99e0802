"""The posterior predictive density of each observation in data that a fit has not seen."""

import math
from typing import Any

import numpy as np
import pandas as pd

from jagslite import data as data_files
from jagslite.errors import UsageError
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import ABSENT
from jagslite.jit.pointers import Floats, Ints
from jagslite.results.criteria import (
    Elpd,
    compute_log_mean,
    has_few_effective_draws,
    warn_of_few_draws,
)
from jagslite.results.run_protocols.criteria import ObservationSelection
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.evaluation.draw_evaluation import Posterior, evaluate_draws, find_inputs
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.new_data import NewData
from jagslite.runtime.evaluation.predictive.likelihood import PredictiveLikelihood
from jagslite.runtime.evaluation.predictive.observations import select_observations
from jagslite.runtime.evaluation.predictive.terms import ModelTerms
from jagslite.runtime.evaluation.recoding import recode_new_data
from jagslite.runtime.evaluation.resampling import find_sources, get_source_draws, parse_resample
from jagslite.runtime.evaluation.specialization import SpecializedModel


def score_data(
    compiled: CompiledModel,
    posterior: Posterior,
    selection: ObservationSelection,
    new_data: Any,
    resample: Any,
) -> Elpd:
    """Return log p(yᵢ | the fitted data) for each response yᵢ in `new_data`."""
    model = FittedModel(compiled.tree, compiled.spec.data, compiled.spec.key)
    choices, fitted_joint = parse_resample(resample, model), Joint(model.graph)
    supplied, _ = recode_new_data(model, data_files.load(new_data))
    if not (responses := model.responses & supplied.keys()):
        raise UsageError(
            "`new_data` holds no response to score",
            fix=f"Add its values of {' or '.join(f'`{n}`' for n in sorted(model.responses))}.",
        )
    data = NewData(model, supplied, [name for name, value in (choices or {}).items() if value])
    specialized = SpecializedModel(model, data, responses)
    sources = find_sources(model, fitted_joint, data, specialized, choices, posterior)
    joint = Joint(specialized.graph)
    terms = ModelTerms(specialized.graph, np.flatnonzero(sources != ABSENT))
    if selection.names is None:
        names = dict.fromkeys(factor.array.name for factor in terms.observations)
        selection = selection._replace(names=[name for name in names if name in responses])
    labels, term_sets = select_observations(terms, selection._replace(labels={}))

    def draw_variables(variables: Ints) -> Floats:
        """Return posterior draws of the fitted nodes, and prior draws of the new ones."""
        x = Expr(joint.dag, joint.dag.substitute(variables, *_build_draws(joint, sources)))
        inputs = find_inputs(x)
        if (sources[inputs] == ABSENT).any():
            raise UsageError("`new_data` needs a new latent node whose prior cannot be drawn from")
        return evaluate_draws(
            x, inputs, get_source_draws(model, sources[inputs], posterior), posterior.keys
        )

    likelihood, sets = PredictiveLikelihood(terms, term_sets, draw_variables), range(len(labels))
    values = likelihood.evaluate_sets(sets, likelihood.draws, sets).reshape(len(labels), -1)
    table = pd.DataFrame({"elpd": compute_log_mean(values), "p": math.nan}, labels)
    estimate = Elpd("Held-out score", table)
    warn_of_few_draws(estimate, has_few_effective_draws(values))
    return estimate


def _build_draws(joint: Joint, sources: Ints) -> tuple[Ints, Ints]:
    """Return the latent variables without a fitted source, and their draws given their parents."""
    variables, draws, has_source = [NO_NODES], [NO_NODES], np.append(sources != ABSENT, False)
    for factor in joint.latent:
        is_new = factor.x.is_symbolic & ~gather_mask(has_source, factor.x.refs)
        if is_new.any() and factor.distribution.spec.can_draw:
            variables.append(factor.x.refs[is_new])
            draws.append(factor.distribution.draw(len(factor)).refs.reshape(is_new.shape)[is_new])
    return np.concatenate(variables), np.concatenate(draws)
