"""Calibration and speed of the default method of spike_slab, on simulated genotypes.

python benchmarks/selection_calibration.py calibration   beside `sample` and the mean-field method
python benchmarks/selection_calibration.py susie         beside susieR, run by --rscript
python benchmarks/selection_calibration.py calls         each call on a small and a large input

Times are CPU times on one thread, after the kernels are compiled.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

for library in ("OMP", "OPENBLAS", "MKL"):  # read when NumPy loads, and inherited by R
    os.environ[f"{library}_NUM_THREADS"] = "1"

import numpy as np  # noqa: E402
from measuring import format_number, print_heading, print_row  # noqa: E402
from selection import simulate_genotypes, simulate_outcome  # noqa: E402

import jagslite  # noqa: E402
from jagslite.selection import credible_sets, load  # noqa: E402

FAMILIES = ("gaussian", "binomial")
COPY_PROBABILITIES = (0.8, 0.97)
BIN_EDGES = np.array([0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1 + 1e-9])

# The default priors of spike_slab, with the grid of log-odds as an interval.
MODEL = """model {{
  for (j in 1:p) {{
    g[j] ~ dbern(1 / (1 + 10^(-log10odds)))
    b[j] ~ dnorm(0, precision * tau)
    beta[j] <- g[j] * b[j]
  }}
  for (i in 1:n) {{
    eta[i] <- a + inprod(X[i, ], beta)
    y[i] ~ {}
  }}
  a ~ dflat()
  log10odds ~ dunif(-log(p) / log(10), -1)
  precision ~ dgamma(5, 5)
  tau {}
}}"""
MODELS = {
    "gaussian": MODEL.format("dnorm(eta[i], tau)", "~ dgamma(0.001, 0.001)"),
    "binomial": MODEL.format("dbern(ilogit(eta[i]))", "<- 1"),
}

SUSIE = """
arguments <- as.integer(commandArgs(TRUE))
X <- matrix(readBin("X", "double", arguments[1] * arguments[2]), arguments[1])
y <- readBin("y", "double", arguments[1])
invisible(susieR::susie(X[, 1:20], y))
seconds <- system.time(fit <- suppressMessages(susieR::susie(X, y)))
cat(jsonlite::toJSON(list(seconds = sum(seconds[1:2]), sets = unname(fit$sets$cs))))
"""


def simulate_blocks(rng, n, p, copy_probability, block_size=10):
    """Return allele counts, of which each copies its neighbour in a block in that share of rows."""
    X = rng.binomial(2, np.repeat(rng.uniform(0.1, 0.5, p // block_size), block_size), (n, p))
    for j in np.flatnonzero(np.arange(p) % block_size):
        X[:, j] = np.where(rng.random(n) < copy_probability, X[:, j - 1], X[:, j])
    return X


def measure_cpu_time(action, *arguments):
    start = time.process_time()
    return action(*arguments), time.process_time() - start


def fit_three_ways(X, y, family, seed):
    """Yield the name of each method, its inclusion probabilities and its credible sets."""
    for name, method in {"default": None, "mean field": "mean_field"}.items():
        fit = jagslite.spike_slab(X, y, family=family, method=method, seed=seed, cores=1)
        yield name, fit.pip, fit.credible_sets()
    data = {"X": X, "y": y, "n": len(X), "p": X.shape[1]}
    with warnings.catch_warnings(action="ignore", category=jagslite.ConvergenceWarning):
        options = dict(monitor="g", chains=1, draws=1000, warmup=200, seed=seed, progress=False)
        fit = jagslite.sample(MODELS[family], data, **options)
    yield "exact sampler", fit["g"].mean(axis=(0, 1)), credible_sets(fit, "g", X)


def measure_calibration(arguments, n=400, p=100):
    print_heading("Family", "Copies", "Method", "True, if pip > 0.95", "Sets that cover", "Size")
    curves = {}
    for family in FAMILIES:
        for copy_probability in COPY_PROBABILITIES:
            rng, results, is_causal = np.random.default_rng(1), {}, []
            for seed in range(arguments.count or 100):
                X = simulate_blocks(rng, n, p, copy_probability)
                causal = rng.choice(p, 3, replace=False)
                t = (X - X.mean(axis=0))[:, causal] @ rng.standard_normal(3)
                noise = rng.standard_normal(n) if family == "gaussian" else rng.logistic(size=n)
                y = t + noise if family == "gaussian" else 1.0 * (t + noise > 0)
                is_causal.extend(np.isin(range(p), causal))
                for name, pip, sets in fit_three_ways(X, y, family, seed):
                    pips, members = results.setdefault(name, ([], []))
                    pips.extend(pip)
                    members.extend(np.isin(each.variables, causal) for each in sets)
            for name, (pips, members) in results.items():
                pips, is_causal = np.array(pips), np.array(is_causal)
                curves[family, copy_probability, name] = pips, is_causal
                cells = [format_fraction(is_causal[pips > 0.95]), *describe_sets(members)]
                print_row([family, f"{copy_probability:.0%}", name, *cells])
    if arguments.plot:
        plot_calibration(curves, arguments.plot)


def format_fraction(is_true):
    return f"{np.mean(is_true):.1%} of {len(is_true)}"


def describe_sets(members):
    """Return the coverage and mean size of sets, given whether each of their members is causal."""
    sizes = list(map(len, members))
    return format_fraction(list(map(any, members))), f"{np.mean(sizes):.1f}"


def plot_calibration(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    for (family, copy_probability, name), (pips, is_causal) in curves.items():
        axes = grid[FAMILIES.index(family), COPY_PROBABILITIES.index(copy_probability)]
        bins = np.digitize(pips, BIN_EDGES)
        counts, pip_sums, causal_counts = (
            np.bincount(bins, weights) for weights in (None, pips, is_causal)
        )
        is_shown = counts >= 5
        x, y = pip_sums[is_shown] / counts[is_shown], causal_counts[is_shown] / counts[is_shown]
        error = np.sqrt(y * (1 - y) / counts[is_shown])
        axes.errorbar(x, y, error, marker="o", markersize=4, linewidth=1, label=name)
        axes.set_title(f"{family}, {copy_probability:.0%} of rows copied", size=10)
    for axes in grid.flat:
        axes.axline((0, 0), (1, 1), color="0.8", zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].legend(frameon=False)
    figure.supxlabel("mean inclusion probability in a bin", size=10)
    figure.supylabel("fraction that are true (± standard error)", size=10)
    figure.savefig(path, dpi=100)


def run_susie(rscript, X, y):
    """Return the credible sets of susieR at its defaults, and its CPU time."""
    with tempfile.TemporaryDirectory() as directory:
        X.T.tofile(Path(directory, "X"))
        y.tofile(Path(directory, "y"))
        Path(directory, "fit.R").write_text(SUSIE)
        command = [rscript, "fit.R", *map(str, X.shape)]
        result = json.loads(subprocess.check_output(command, cwd=directory))
    return [np.array(each) - 1 for each in result["sets"]], result["seconds"][0]


def find_sets(X, y):
    fit = jagslite.spike_slab(X, y, family="gaussian", seed=1, cores=1)
    return [each.variables for each in fit.credible_sets()]


def select_shared_sets(sets, other_sets):
    """Return the `sets` that overlap one of `other_sets`: the signals that both methods report."""
    return [each for each in sets if any(np.isin(each, other).any() for other in other_sets)]


def measure_susie(arguments, n=1000):
    print_heading(
        "Data", "Method", "Seconds", "Sets that cover", "Size", "Size if shared", "Speed ratio"
    )
    rng = np.random.default_rng(1)
    for p, count in (1000, 20), (5000, 12):
        members, seconds = {"susieR": [], "jagslite": []}, {"susieR": 0, "jagslite": 0}
        shared_sizes, count = {name: [] for name in members}, arguments.count or count
        for index in range(count):
            X = simulate_genotypes(rng, n, p).astype(float)
            y, causal = simulate_outcome(rng, X, "gaussian", 8)
            if not index:
                find_sets(X, y)  # compiles the kernels, or loads them
            results = run_susie(arguments.rscript, X, y), measure_cpu_time(find_sets, X, y)
            for name, (sets, cpu_time) in zip(members, results, strict=True):
                members[name] += [np.isin(variables, causal) for variables in sets]
                seconds[name] += cpu_time
            for name, own, other in zip(members, results, results[::-1], strict=True):
                shared_sizes[name] += map(len, select_shared_sets(own[0], other[0]))
        for name in members:
            cells = format_number(seconds[name] / count), *describe_sets(members[name])
            ratio = format_number(seconds["susieR"] / seconds[name])
            shared_size = f"{np.mean(shared_sizes[name]):.1f}"
            print_row([f"{count} of {n} x {p}", name, *cells, shared_size, ratio])


def time_calls(X, y, family, path):
    """Return the CPU time of each call by name."""
    fit, seconds = measure_cpu_time(lambda: jagslite.spike_slab(X, y, family=family, seed=1))
    calls = {
        "summary": fit.summary,
        "intervals": fit.intervals,
        "covariates": fit.covariates,
        "draws": fit.draws,
        "predict": lambda: fit.predict(X),
        "cross_validate": fit.cross_validate,
        "save": lambda: fit.save(path),
        "load": lambda: load(path),
    }
    return {"spike_slab": seconds} | {name: measure_cpu_time(f)[1] for name, f in calls.items()}


def measure_calls(arguments):
    rng, columns = np.random.default_rng(1), {}
    with tempfile.TemporaryDirectory() as directory:
        for family in FAMILIES:
            for n, p in (200, 100), (200, 100), (1000, 5000):  # the first loads the kernels
                X = simulate_genotypes(rng, n, p)
                y, _ = simulate_outcome(rng, X, family, 8)
                columns[f"{family}, {n} x {p}"] = time_calls(X, y, family, Path(directory, "fit"))
    print_heading("Milliseconds", *columns)
    for name in next(iter(columns.values())):
        print_row([name, *(format_number(1000 * times[name]) for times in columns.values())])


if __name__ == "__main__":
    benchmarks = {
        part.__name__.removeprefix("measure_"): part
        for part in (measure_calibration, measure_susie, measure_calls)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=benchmarks, nargs="?", default="calls")
    parser.add_argument("--count", type=int, help="data sets for each setting")
    parser.add_argument("--plot", help="file for the calibration plot")
    parser.add_argument("--rscript", default="Rscript", help="an Rscript with susieR and jsonlite")
    arguments = parser.parse_args()
    benchmarks[arguments.part](arguments)
