"""The state of a fit, and the evaluations that its other methods use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from jagslite.errors import UsageError
from jagslite.results.draws import Draws, Names, convert_to_name_list
from jagslite.results.trace import Floats, Indices, Labels, Trace

if TYPE_CHECKING:
    from jagslite.results.fit import Fit
    from jagslite.results.run_protocols import Run

DEFAULT_QUANTILES = (0.025, 0.5, 0.975)


class FitBase(Draws):
    def __init__(
        self,
        draws: Mapping[str, Trace],
        *,
        run: Run | None = None,
        labels: Mapping[str, Labels] | None = None,
        iterations: range | None = None,
        divergences: Sequence[int] | Indices | None = None,
        moments: Mapping[str, tuple[Floats, Floats]] | None = None,
        sample_statistics: Mapping[str, Floats] | None = None,
    ) -> None:
        super().__init__(
            draws, labels=labels, iterations=iterations, divergences=divergences, moments=moments
        )
        self.run = run
        self.sample_statistics = dict(sample_statistics or {})

    def log_likelihood(self, names: Names = None) -> Self:
        """Return the log density of each observed node at each draw.

        If that needs nodes that were not monitored, the sampling iterations are run again. The
        same holds for `dic`, `waic`, `loo` and `predict`.

        Parameters
        ----------
        names : str or iterable of str, optional
            Observed variables or parts of them. By default, all.

        Returns
        -------
        Fit
            For each variable an array (chain, draw, *shape), with NaN for unobserved elements.
            The value of a multivariate node is in its first element.

        Raises
        ------
        UsageError
            If a name is not observed, nothing is observed, or the fit holds only draws.
        """
        traces = self._require_run("the log-likelihood").compute_log_likelihood()
        if not any(len(trace.defined_indices) for trace in traces.values()):
            raise UsageError("the model has no observed node, so it has no log-likelihood")
        for name in [] if names is None else convert_to_name_list(names):
            if str(name).partition("[")[0].strip() not in traces:
                raise UsageError(f"`{name}` is not observed; these are: {', '.join(traces)}")
        selected = Draws(traces, labels=self.labels).select_traces(names)
        return type(self)(selected, labels=self.labels, iterations=self.iterations)

    def predict(self, new_data: Any = None, monitor: Names = None, *, resample: Any = None) -> Fit:
        """Draw from the posterior predictive distribution, once for each posterior draw.

        Parameters
        ----------
        new_data : mapping, DataFrame, path or list of these, optional
            Values that replace those of the fitted data, such as the covariates of new rows.
            Categories are matched by label and columns by name. What the model computed from all
            rows, such as `mean(x[])`, keeps its fitted value. By default, the observations are
            replicated.
        monitor : str or iterable of str, optional
            The nodes to return. By default, the responses.
        resample : str, iterable of str or mapping of str to bool, optional
            Overrides which `~` variables are drawn again. By default, a latent node is redrawn
            from its prior if its unit is new or its parents changed, and otherwise keeps its
            posterior draws. A name or True redraws all of a variable, with its descendants;
            False keeps its fitted values by position.

        Returns
        -------
        Fit
            Arrays of shape (chain, draw, *shape). It holds only draws, without a model.

        Raises
        ------
        DataError
            If `new_data` cannot be read, or does not fit the model.
        ModelError
            If a requested node has a distribution that cannot be drawn from.
        UsageError
            If `new_data` may describe either fitted or new units and `resample` is not given, if
            another argument is invalid, or if the fit holds only draws.
        """
        names = None if monitor is None else convert_to_name_list(monitor)
        return self._require_run("prediction").predict(new_data, names, resample)

    def _require_run(self, purpose: str) -> Run:
        if self.run is None:
            raise UsageError(
                f"{purpose} needs the model, and this fit holds only draws",
                fix="Use the fit that `sample` returned.",
            )
        return self.run
