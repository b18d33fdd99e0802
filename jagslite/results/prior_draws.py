"""Draws from the prior, which remember the data that were set aside."""

from collections.abc import Mapping
from typing import Any

from jagslite.extras import import_optional_module
from jagslite.results.draws import Draws
from jagslite.results.fit import Fit
from jagslite.results.trace import Floats


class PriorDraws(Fit):
    """What `sample_prior` returns. `observed_values` holds the data of the responses."""

    observed_values: Mapping[str, Floats] = {}
    integer_names: frozenset[str] = frozenset()

    def split_into_groups(self) -> dict[str, Draws]:
        """Return the parameters and the responses, under the names of their ArviZ groups."""
        responses = {key: x for key, x in self.traces.items() if x.name in self.observed_values}
        parameters = {key: x for key, x in self.traces.items() if key not in responses}
        return {
            group: Draws(traces, labels=self.labels, iterations=self.iterations)
            for group, traces in (("prior", parameters), ("prior_predictive", responses))
            if traces
        }

    def to_arviz(
        self, *, log_likelihood: bool = True, predictive: bool = False, prior: bool = True
    ) -> Any:
        """Return the groups `prior`, `prior_predictive` and `observed_data`, for any arguments."""
        from jagslite.results.export import to_arviz

        arviz = import_optional_module("arviz", "arviz")
        groups = self.split_into_groups()
        return to_arviz(arviz, groups, {}, self.observed_values, self.integer_names)
