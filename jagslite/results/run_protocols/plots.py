"""What `PlotMethods` needs from the model and the chains."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from jagslite.results.draws import Draws
from jagslite.results.trace import Floats


class CurveRequest(NamedTuple):
    """The arguments of a curve plot that determine its values. `Fit.plot` documents them."""

    name: str
    x: str
    group_by: str | None
    at: Mapping[str, float | str]
    x_values: Floats | None
    predictive: bool


class Curve(NamedTuple):
    """The response curve of one group, with its observations."""

    label: str
    x: Floats
    draws: Floats  # (draw, x)
    predictions: Floats | None  # (draw, x): new observations
    observed_x: Floats
    observed_y: Floats


class CurveSet(NamedTuple):
    curves: list[Curve]
    y_label: str
    x_labels: Sequence[str] | None  # of the codes 1, 2, ... if x is text
    conditions: list[str]  # what is held constant, such as "age = 41.5"


class RunSettings(NamedTuple):
    """`seed` and `version` are None if they were not recorded."""

    seed: int | None
    version: str | None
    warmup: int


class PlotRun(Protocol):
    def get_settings(self) -> RunSettings: ...

    def compute_curves(self, request: CurveRequest) -> CurveSet:
        """Return posterior draws of the expected value of a node, on a grid of a covariate."""

    def replicate_observations(self, names: Sequence[str], draw_count: int) -> Draws:
        """Return replicates of `names` at about `draw_count` evenly spaced draws."""
