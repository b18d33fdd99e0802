"""One timed run of an example in each engine."""

import importlib.util
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jagslite
from benchmarks.measuring import Example, measure_time
from jagslite.data import write_dump
from jagslite.errors import ConvergenceWarning
from jagslite.results.diagnostics import compute_diagnostics, compute_mean_ess
from jagslite.results.draws import Draws
from jagslite.results.trace import Floats, Trace

CHAINS, WARMUP = 2, 1000
_MAX_LOW_RANK_DIMENSIONS = 200  # with many more, that adaptation alone takes minutes


class Result(NamedTuple):
    """The (chain, draw) values of each monitored element, the timed seconds and the build time."""

    columns: dict[str, Floats]
    seconds: float
    build_seconds: float

    @property
    def rate(self) -> float:
        """The minimum bulk ESS, capped at the number of draws, per second."""
        draws = np.stack(list(self.columns.values()))
        return float(min(compute_diagnostics(draws).ess_bulk.min(), draws[0].size) / self.seconds)

    def compute_max_z_score(self, other: "Result") -> float:
        """Return the largest z-score of the difference in probability below a pooled quantile."""
        z_scores = [0.0]
        for name in self.columns.keys() & other.columns.keys():
            pair = self.columns[name], other.columns[name]
            pooled_draws = np.concatenate(pair, axis=None)
            quantiles = np.quantile(pooled_draws, (0.1, 0.5, 0.9), method="lower")[:, None, None]
            indicators = [(values <= quantiles).astype(float) for values in pair]
            probability, other_probability = (
                indicator.mean(axis=(1, 2)) for indicator in indicators
            )
            pooled = (probability + other_probability) / 2
            variance = (
                pooled
                * (1 - pooled)
                * sum(1 / compute_mean_ess(indicator) for indicator in indicators)
            )
            z_scores += list(np.abs(probability - other_probability) / np.sqrt(variance + 1e-12))
        return float(max(z_scores))


def has_jags() -> bool:
    if not shutil.which("Rscript"):
        return False
    check = subprocess.run(["Rscript", "-e", "library(rjags)"], capture_output=True, check=False)
    return check.returncode == 0


def has_nutpie() -> bool:
    return all(importlib.util.find_spec(name) for name in ("pymc", "nutpie"))


def run_jagslite(example: Example, draws: int) -> Result:
    """Time one call, from model text and data file to draws, with compiled code already loaded."""
    data, monitor = example.directory / "data.R", example.monitor
    # Each call gets a different text, so that no cached model is reused.
    warm_up_text, build_text, sample_text = (f"{example.text}\n# {k}" for k in range(3))
    options: dict[str, Any] = {"chains": CHAINS, "warmup": WARMUP, "cores": 1, "progress": False}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        jagslite.sample(warm_up_text, data=data, monitor=monitor, draws=100, seed=1, **options)
    _, build_seconds = measure_time(
        lambda: jagslite.Model(build_text, data=data, chains=CHAINS, seed=1)
    )
    fit, seconds = measure_time(
        lambda: jagslite.sample(
            sample_text, data=data, monitor=monitor, draws=draws, seed=2, **options
        )
    )
    return Result(dict(fit.select_elements()), seconds, build_seconds)


def run_jags(example: Example, draws: int, glm: bool = False, warmup: int = WARMUP) -> Result:
    """Time building, warm-up and sampling, excluding R's start-up. Raises if JAGS fails."""
    with tempfile.TemporaryDirectory() as directory:
        inits, output = Path(directory, "inits.R"), Path(directory, "output")
        write_dump(_build_jags_inits(example), inits)
        files = [example.directory / "model.bug", example.directory / "data.R", inits, output]
        arguments = [*files, CHAINS, warmup, draws, glm, *example.monitor]
        script = Path(__file__).with_name("run_jags.R")
        subprocess.run(["Rscript", script, *map(str, arguments)], capture_output=True, check=True)
        lines = output.read_text().splitlines()
        values = np.fromfile(f"{output}.bin").reshape(CHAINS, -1, draws).swapaxes(0, 1)
    seconds = [float(line) for line in lines[:3]]
    return Result(dict(zip(lines[3:], values, strict=True)), sum(seconds), seconds[0])


def _build_jags_inits(example: Example) -> dict[str, Floats]:
    """Return initial values for the latent states that JAGS cannot initialise."""
    data = example.data
    if example.directory.name == "occupancy":
        return {"present": np.ones(len(data["heard"]))}
    if example.directory.name == "recapture":
        years = np.arange(1, data["years"] + 1)
        return {"alive": np.where(years > data["ringed"][:, None], 1, np.nan)}
    return {}


def run_nutpie(
    port: Callable[[Mapping[str, Any]], None],
    data: Mapping[str, Any],
    monitor: Sequence[str],
    draws: int,
) -> Result:
    """Time warm-up and sampling, with the faster of nutpie's two mass matrix adaptations."""
    import nutpie
    import pymc

    with pymc.Model() as model:
        port(data)
    names = [name for name in monitor if name in model.named_vars]
    compiled, build_seconds = measure_time(
        lambda: nutpie.compile_pymc_model(model, var_names=names)
    )

    def sample(low_rank: bool, **extra_options: bool) -> Any:
        options = {"chains": CHAINS, "tune": WARMUP, "draws": draws, "cores": 1, "seed": 1}
        options |= {"save_warmup": False, "progress_bar": False, **extra_options}
        # The last nutpie for Python 3.11 has only this keyword, which later versions deprecate.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return nutpie.sample(compiled, low_rank_modified_mass_matrix=low_rank, **options)

    def run_with_mass_matrix(low_rank: bool) -> Result:
        # Conversion to xarray is slow, so the timed run returns the raw trace.
        # The same seed then gives the same draws again.
        _, seconds = measure_time(lambda: sample(low_rank, return_raw_trace=True))
        posterior = sample(low_rank).posterior
        traces = {name: Trace.from_array(posterior[name].values, name) for name in names}
        return Result(dict(Draws(traces).select_elements()), seconds, build_seconds)

    choices = [False, True] if compiled.n_dim <= _MAX_LOW_RANK_DIMENSIONS else [False]
    return max(map(run_with_mass_matrix, choices), key=lambda result: result.rate)
