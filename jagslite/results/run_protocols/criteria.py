"""What `CriteriaMethods` needs from the model and the chains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from jagslite.results.criteria import Elpd
    from jagslite.results.trace import Labels


class ObservationSelection(NamedTuple):
    """The observations to score. `labels` are the fit's, which `names` may use as subscripts."""

    names: Sequence[str] | None
    group_by: str | None
    labels: Mapping[str, Labels]


class CriteriaRun(Protocol):
    def compute_waic(self, selection: ObservationSelection) -> Elpd: ...

    def compute_loo(
        self, selection: ObservationSelection, max_refits: int | None, executor: Executor | None
    ) -> Elpd: ...

    def cross_validate(
        self, selection: ObservationSelection, fold_count: int, seed: int, executor: Executor | None
    ) -> Elpd: ...

    def score_data(self, selection: ObservationSelection, new_data: Any, resample: Any) -> Elpd: ...
