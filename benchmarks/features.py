"""Time each feature through each interface, on a small and a large input.

    python -m benchmarks.features [KEYWORD ...]

Keywords select the rows whose names contain one of them. The inputs are simulated. Each figure is
the wall-clock time of one run, after compilation. Commands and scripts start a new process.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import jagslite
from benchmarks.measuring import format_number, measure_time, print_heading, print_row
from jagslite import pyjags
from jagslite.data import load, write_dump

REGRESSION = """model {
  for (i in 1:length(x)) { y[i] ~ dnorm(a + b * x[i], tau) }
  a ~ dnorm(0, 0.01)
  b ~ dnorm(0, 0.01)
  tau ~ dgamma(1, 1)
}"""
EFFECTS = """model {
  for (i in 1:length(x)) {
    effect[i] ~ dnorm(centre, 0.1)
    y[i] ~ dnorm(effect[i] + x[i], 1)
  }
  centre ~ dnorm(0, 0.01)
}"""
COLUMNS = ["x", "y", *(f"z{k}" for k in range(6))]
BYTES_PER_ROW = 7.5 * len(COLUMNS)
WIDE_CHAINS, WIDE_DRAWS = 2, 50  # of the runs that monitor many elements


@dataclass
class Inputs:
    """The inputs of the features at one size, created on first use in the working directory."""

    file_bytes: int
    lines: int
    elements: int
    observations: int

    @cached_property
    def table(self) -> np.ndarray:
        shape = int(self.file_bytes / BYTES_PER_ROW), len(COLUMNS)
        return np.random.default_rng(1).normal(size=shape).round(4)

    @cached_property
    def csv_file(self) -> str:
        lines = (",".join(map(repr, row)) for row in self.table.tolist())
        return write_file("table.csv", "\n".join([",".join(COLUMNS), *lines]))

    @cached_property
    def mixed_file(self) -> str:
        header, *rows = Path(self.csv_file).read_text(encoding="utf-8").splitlines()
        missing_row = ",".join(["NA"] * len(COLUMNS))
        lines = (f"{'AB'[k % 2]},{row if k % 99 else missing_row}" for k, row in enumerate(rows))
        return write_file("mixed.csv", "\n".join([f"group,{header}", *lines]))

    @cached_property
    def dump_file(self) -> str:
        write_dump(dict(zip(COLUMNS, self.table.T, strict=True)), "table.R")
        return "table.R"

    @cached_property
    def long_model(self) -> str:
        """The path of a model without loops, like one that a program generates."""
        pairs = (
            f"m{k} ~ dnorm(centre, 1)\ny[{k}] ~ dnorm(m{k} + x[{k}], 2)"
            for k in range(1, self.lines // 2 + 1)
        )
        write_dump(simulate_regression_data(self.lines // 2), "long.R")
        return write_file("long.bug", "\n".join(["model {", *pairs, "centre ~ dnorm(0, 0.01) }"]))

    @cached_property
    def wide_data(self) -> dict[str, Any]:
        return simulate_regression_data(self.elements)

    @cached_property
    def wide_files(self) -> list[str]:
        write_dump(self.wide_data, "wide.R")
        return [write_file("wide.bug", EFFECTS), "--data", "wide.R"]

    @cached_property
    def wide_script(self) -> str:
        commands = [
            f'model in "{self.wide_files[0]}"\ndata in "{self.wide_files[-1]}"',
            f"compile, nchains({WIDE_CHAINS})\ninitialize",
            f"monitor effect\nupdate {WIDE_DRAWS}\ncoda *",
        ]
        return write_file("wide.cmd", "\n".join(commands))

    @cached_property
    def wide_fit(self) -> jagslite.Fit:
        return sample_wide(self.wide_data)

    @cached_property
    def saved_fit(self) -> str:
        self.wide_fit.save("wide.fit")
        return "wide.fit"

    @property
    def regression_fit(self) -> jagslite.Fit:
        """A new fit that monitors only `b`, so that the other nodes must be replayed."""
        return jagslite.sample(REGRESSION, simulate_regression_data(self.observations), "b", seed=1)

    @cached_property
    def long_fit(self) -> jagslite.Fit:
        return jagslite.sample(EFFECTS, simulate_regression_data(self.observations // 10), seed=1)


def simulate_regression_data(size: int) -> dict[str, Any]:
    x, noise = np.random.default_rng(1).normal(size=(2, size))
    return {"x": x, "y": 1 + x + noise}


def write_file(name: str, text: str) -> str:
    Path(name).write_text(text + "\n", encoding="utf-8")
    return name


def sample_wide(data: dict[str, Any]) -> jagslite.Fit:
    return jagslite.sample(EFFECTS, data, chains=WIDE_CHAINS, draws=WIDE_DRAWS, seed=1)


def sample_as_pyjags(data: dict[str, Any]) -> None:
    model = pyjags.Model(EFFECTS, data=data, chains=WIDE_CHAINS, progress_bar=False, seed=1)
    model.sample(WIDE_DRAWS, ["effect", "centre"])


def run_command(*arguments: Any) -> None:
    line = [sys.executable, "-m", "jagslite", *map(str, arguments)]
    process = subprocess.run(line, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)


def check_data(file: str) -> None:
    run_command("check", write_file("regression.bug", REGRESSION), "--data", file)


def run_wide(files: list[str]) -> None:
    run_command("run", *files, "--chains", WIDE_CHAINS, "--draws", WIDE_DRAWS, "-o", "draws.csv")


def resume_by_command(file: str) -> None:
    run_command("resume", file, "--draws", 1)


DATA, TEXT = "{0.file_bytes:,} bytes", "{0.lines:,} lines"
WIDE = f"{{0.elements:,}} elements × {WIDE_CHAINS * WIDE_DRAWS} draws"
LONG, OBSERVATIONS = "{1:,} elements × 4,000 draws", "{0.observations:,} observations"

# Each row has a name, a size label, the untimed attribute of Inputs, and the timed function.
FEATURES: list[tuple[str, str, str, Callable[[Any], object]]] = [
    ("Read an R dump", DATA, "dump_file", load),
    ("Read a CSV file", DATA, "csv_file", load),
    ("The same with labels and missing values", DATA, "mixed_file", load),
    ("`jagslite check`, with a CSV file", DATA, "csv_file", check_data),
    ("Build a long model", TEXT, "long_model", lambda file: jagslite.Model(file, "long.R")),
    ("Sample, with many monitors", WIDE, "wide_data", sample_wide),
    ("The same through pyjags", WIDE, "wide_data", sample_as_pyjags),
    ("The same by `jagslite run`, to CSV", WIDE, "wide_files", run_wide),
    (
        "The same by a script, to CODA",
        WIDE,
        "wide_script",
        lambda file: run_command("script", file),
    ),
    ("Print the summary", WIDE, "wide_fit", str),
    ("`to_csv`", WIDE, "wide_fit", lambda fit: fit.to_csv("draws.csv")),
    ("`to_pandas`", WIDE, "wide_fit", jagslite.Fit.to_pandas),
    ("`to_xarray`", WIDE, "wide_fit", jagslite.Fit.to_xarray),
    ("`save`", WIDE, "wide_fit", lambda fit: fit.save("again.fit")),
    ("`load`", WIDE, "saved_fit", jagslite.load),
    ("`resume`, for one draw", WIDE, "saved_fit", lambda file: jagslite.resume(file, 1)),
    ("`jagslite resume`, for one draw", WIDE, "saved_fit", resume_by_command),
    ("`report`, with every plot", WIDE, "wide_fit", lambda fit: fit.report("report.html")),
    ("`summary`", LONG, "long_fit", jagslite.Fit.summary),
    ("`plot`", LONG, "long_fit", lambda fit: fit.plot(path="trace.png")),
    ("`predict`", OBSERVATIONS, "regression_fit", jagslite.Fit.predict),
    ("`dic`", OBSERVATIONS, "regression_fit", jagslite.Fit.dic),
    ("`waic`", OBSERVATIONS, "regression_fit", jagslite.Fit.waic),
    ("`loo`", OBSERVATIONS, "regression_fit", jagslite.Fit.loo),
]


def measure_feature(inputs: Inputs, input_name: str, action: Callable[[Any], object]) -> float:
    value = getattr(inputs, input_name)
    return measure_time(lambda: action(value))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each feature on a small and a large input.")
    parser.add_argument("keywords", nargs="*", help="select the rows whose names contain one")
    keywords = parser.parse_args().keywords or [""]
    warnings.simplefilter("ignore", jagslite.JagsliteWarning)  # short runs, and unused columns
    small, large = Inputs(5_000, 10, 10, 100), Inputs(50_000_000, 10_000, 100_000, 10_000)

    print_heading("Feature", "Small", "Seconds", "Large", "Seconds")
    with (
        tempfile.TemporaryDirectory() as small_directory,
        tempfile.TemporaryDirectory() as large_directory,
    ):
        for name, size, input_name, action in FEATURES:
            if not any(keyword.lower() in name.lower() for keyword in keywords):
                continue
            with contextlib.chdir(small_directory):
                measure_feature(small, input_name, action)  # imports and compiles
            cells = [name]
            for inputs, directory in (small, small_directory), (large, large_directory):
                with contextlib.chdir(directory):
                    cells.append(size.format(inputs, inputs.observations // 10))
                    cells.append(format_number(measure_feature(inputs, input_name, action)))
            print_row(cells)


if __name__ == "__main__":
    main()
