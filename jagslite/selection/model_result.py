"""The result of `variational`, named after the nodes of the model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from jagslite.codegen.program import Registers
from jagslite.graph.graph import Graph
from jagslite.jit.pointers import Floats
from jagslite.jit.random_streams import ChainContext
from jagslite.results.fit import Fit
from jagslite.runtime import arguments, monitors
from jagslite.runtime.compiled_model import ModelSpec
from jagslite.selection import inputs, summaries
from jagslite.selection.kernels import Matrix
from jagslite.selection.model_columns import select_model_columns
from jagslite.selection.model_fitter import LatticeMeanField, ModelFitter
from jagslite.selection.options import FitOptions
from jagslite.selection.posterior import Posterior
from jagslite.selection.priors import Priors
from jagslite.selection.result import Selection
from jagslite.selection.storage import Columns

if TYPE_CHECKING:
    import pandas as pd

_DIAGNOSTICS = ["mcse", "ess_bulk", "ess_tail", "r_hat"]


class ApproximateFit(Fit):
    """Draws from one short chain, whose diagnostics cannot show what it has not visited."""

    _source = "one short chain"

    def __repr__(self) -> str:
        return super().__repr__().replace("<Fit", f"<Approximate fit ({self._source})", 1)

    def __str__(self) -> str:
        return f"{super().__str__()}\nThese draws are approximate ({self._source})."

    def summary(self, *arguments: Any, **options: Any) -> pd.DataFrame:
        """Return the table of `Fit.summary`, labelled as approximate. Unknown errors are NaN."""
        table = super().summary(*arguments, **options)
        table.loc[self._has_unknown_error(table), _DIAGNOSTICS] = np.nan
        return table.rename_axis(columns="approximate")

    def _has_unknown_error(self, table: pd.DataFrame) -> Matrix:
        return np.asarray(table["mcse"] == 0)


class MeanFieldFit(ApproximateFit):
    """Draws from a mean-field approximation, whose error no convergence diagnostic measures."""

    _source = "mean field"

    def _has_unknown_error(self, table: pd.DataFrame) -> Matrix:
        return np.ones(len(table), bool)


class ModelSelection(Selection):
    """The result of `variational`: a `Selection` with variables named after their indicators.

    `fit["b0"]` gives 1,000 draws of any node, with shape (1, draw, *shape). See `Selection` for the
    attributes.
    """

    def __init__(
        self,
        graph: Graph,
        priors: Priors,
        spec: ModelSpec,
        options: FitOptions,
        posterior: Posterior | None = None,
    ) -> None:
        super().__init__(priors.problem, ModelFitter(options, priors), posterior)
        self._graph, self._priors, self._spec = graph, priors, spec
        self._draw_cached = lru_cache(maxsize=1)(self._draw_jointly)
        regression = priors.regression
        self._effects = graph.dag.add_variables(len(regression.slabs))
        state = priors.planner_state
        draws = *state.conditional_draws, *regression.build_slab_draws(priors.joint, self._effects)
        self._planner_state = replace(state, conditional_draws=draws)

    def __str__(self) -> str:
        table = self.hyperparameters()
        text = table.to_string(float_format="{:.4g}".format)
        return super().__str__() + f"\n\n{text}" * (len(table) > 0)

    def __getitem__(self, name: str) -> Floats:
        return self.sample(monitor=name)[name]

    @property
    def grid(self) -> dict[str, Floats]:
        """A dict of each hyperparameter's values at the grid points, by node name."""
        mean_field = cast("LatticeMeanField", self._mean_field)
        values = self._constrain_positions(mean_field.lattice.compute_position(mean_field.indices))
        return dict(zip(self._get_hyperparameter_names(), values.T, strict=True))

    def _get_hyperparameter_names(self) -> list[str]:
        return list(map(str, self._priors.format_labels(self._priors.hyperparameters)))

    def _constrain_positions(self, positions: Floats) -> Floats:
        return np.array([self._priors.evaluate_prior(position)[1] for position in positions])

    def _read_new_rows(self, X: Any, Z: Any) -> tuple[Columns, Floats]:
        return super()._read_new_rows(*select_model_columns(self.problem, self._spec.data, X, Z))

    def _describe_inputs(self) -> dict[str, Any]:
        text, data, _, key, dialect, _ = self._spec
        dataset = {"data": data.values, "labels": data.labels, "column_names": data.column_names}
        return {"model": {"text": text, "key": key, "dialect": dialect.name, **dataset}}

    def summary(self, level: float = 0.95, top: int = 5) -> pd.DataFrame:
        """Return the table of `Selection.summary`, followed by the intercept and covariates.

        Parameters
        ----------
        level : float, default 0.95
            Probability of each credible set or interval.
        top : int, default 5
            Also list this many variables with the highest `pip`.

        Returns
        -------
        pandas.DataFrame
            One row for each listed variable and each covariate.

        Raises
        ------
        UsageError
            If an argument is invalid.
        """
        import pandas as pd

        table = super().summary(level, top)
        if not self.problem.m:
            return table
        covariates = self.covariates(level).set_axis(table.columns[-3:], axis=1).assign(pip=1.0)
        return pd.concat([table, covariates.rename_axis("variable")])

    def hyperparameters(self, level: float = 0.95) -> pd.DataFrame:
        """Return the posterior mean and an equal-tailed interval of each hyperparameter.

        Parameters
        ----------
        level : float, default 0.95
            Probability of the intervals.

        Returns
        -------
        pandas.DataFrame
            Columns `mean`, `lower` and `upper`, indexed by node name.

        Raises
        ------
        UsageError
            If `level` is not between 0 and 1.
        """
        inputs.require_between(level, "level", 0, 1)
        draws = self._constrain_positions(self._interval_draws.positions)
        table = summaries.summarize_draws(draws, self._get_hyperparameter_names(), level)
        if self.method == "mean_field":
            table["mean"] = [values @ self.w for values in self.grid.values()]
        return table

    def draws(
        self, size: int = 1000, seed: int | None = None, monitor: str | Iterable[str] | None = None
    ) -> dict[str, Matrix]:
        """Return posterior draws of nodes, as arrays.

        Parameters
        ----------
        size : int, default 1000
            Number of draws.
        seed : int, optional
            By default, a seed that is fixed for this fit.
        monitor : str or iterable of str, optional
            Nodes to draw. The default is the model's parameters.

        Returns
        -------
        dict of str to ndarray
            An array of shape (size, *shape) for each node.

        Raises
        ------
        UsageError
            If a node does not exist, or another argument is invalid.
        """
        return {name: values[0] for name, values in self.sample(size, monitor, seed).items()}

    def sample(
        self, draws: int = 1000, monitor: str | Iterable[str] | None = None, seed: int | None = None
    ) -> Fit:
        """Return posterior draws of nodes, as a `Fit`.

        Calls with the same `draws` and `seed` return parts of the same joint draws.

        Parameters
        ----------
        draws : int, default 1000
            Number of draws.
        monitor : str or iterable of str, optional
            Nodes to draw. The default is the model's parameters.
        seed : int, optional
            By default, a seed that is fixed for this fit.

        Returns
        -------
        Fit
            One chain, with the usual summary, plots and exports. It continues the fit's chain, or
            has independent draws from the mean-field approximation.

        Raises
        ------
        UsageError
            If a node does not exist, or another argument is invalid.
        """
        draws = arguments.validate_count("draws", draws, 1)
        seed = self.fitter.options.seed + 1 if seed is None else arguments.validate_seed(seed)
        graph, priors, regression = self._graph, self._priors, self._priors.regression
        names = arguments.validate_names(
            "monitor", monitors.get_default_monitors(graph) if monitor is None else monitor
        )
        with np.errstate(all="ignore"):
            monitor_specs = {
                name: monitors.resolve_monitor(graph, priors.joint, name) for name in names
            }
            monitors.check_memory_limit(monitor_specs, draws, "Request fewer draws.")
            nodes = monitors.Monitors(self._planner_state, monitor_specs)

        rng, joint_draws = np.random.default_rng(seed), self._draw_cached(draws, seed)
        variables = [
            regression.indicators,
            self._effects,
            regression.covariates,
            priors.hyperparameters,
        ]
        beta = joint_draws.build_beta(np.arange(self.problem.p))[:, priors.indicator_indices]
        values = [beta != 0, beta, joint_draws.u, self._constrain_positions(joint_draws.positions)]
        context = ChainContext(np.zeros(len(graph.dag.variables)), int(rng.integers(2**62)))
        registers = Registers(nodes.program, context)
        state_indices, monitored_values = (
            graph.dag.get_state_indices(np.concatenate(variables)),
            np.empty((draws, nodes.traced_count)),
        )
        for row in range(draws):
            context.iteration = row
            context.state[state_indices] = np.concatenate([part[row] for part in values])
            monitored_values[row] = registers.run(registers.prologue)[: nodes.traced_count]
        monitors.warn_of_nan(graph, monitor_specs, monitored_values[None])
        fit_class = MeanFieldFit if self.method == "mean_field" else ApproximateFit
        return fit_class(monitors.build_traces(monitor_specs, monitored_values[None]))
