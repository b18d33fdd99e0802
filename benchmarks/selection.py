"""Time spike_slab on simulated genotypes, beside R's varbvs where that is installed.

python benchmarks/selection.py speed      one thread each, from the same starting values
python benchmarks/selection.py memory     peak memory of one `--method` on 5,000 x 100,000
python benchmarks/selection.py inputs     each kind of X, including a PLINK file
python benchmarks/selection.py model      `variational` on a model's text against the array call
python benchmarks/selection.py exact      an iteration of the exact sampler, for each kind of model
python benchmarks/selection.py coverage   how often a 95% credible set contains a causal variable
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import NormalDist

for library in ("OMP", "OPENBLAS", "MKL"):  # read when NumPy loads, and inherited by R
    os.environ[f"{library}_NUM_THREADS"] = "1"

import numpy as np  # noqa: E402

from jagslite import ConvergenceWarning, Model  # noqa: E402
from jagslite.selection import spike_slab, variational  # noqa: E402

VARBVS = """
arguments <- commandArgs(TRUE)
n <- as.integer(arguments[1]); p <- as.integer(arguments[2])
read <- function(name, rows, columns) matrix(readBin(name, "double", rows * columns), rows)
X <- read("X", n, p); y <- c(read("y", n, 1))
alpha <- read("alpha", p, 20); mu <- read("mu", p, 20)
seconds <- system.time(fit <- varbvs::varbvs(X, NULL, y, family = arguments[3], alpha = alpha,
                                             mu = mu, initialize.params = TRUE, verbose = FALSE))
writeBin(unname(c(sum(seconds[1:2]), fit$logw, fit$pip)), "result")
cat(format(packageVersion("varbvs")))
"""


def simulate_genotypes(rng, n, p, block_size=20):
    """Return allele counts. Adjacent columns of a block have a random, common correlation."""
    X = np.empty((n, p), np.int8)
    for first in range(0, p, block_size):
        width = min(block_size, p - first)
        latent = rng.standard_normal((width, 2, n), np.float32)
        correlation = rng.choice([0.5, 0.9, 0.99, 0.999])
        for j in range(1, width):
            latent[j] = correlation * latent[j - 1] + np.sqrt(1 - correlation**2) * latent[j]
        threshold = NormalDist().inv_cdf(rng.uniform(0.05, 0.5))
        X[:, first : first + width] = (latent < threshold).sum(axis=1).T
    return X


def simulate_outcome(rng, X, family, causal_count):
    """Return y, and the indices of the columns that affect it."""
    causal = rng.choice(X.shape[1], causal_count, replace=False)
    t = X[:, causal] @ rng.normal(0, 0.7, causal_count)
    t -= t.mean()
    if family == "gaussian":
        return t + rng.normal(0, 2, len(t)), causal
    return (t + rng.logistic(size=len(t)) > 0).astype(float), causal


def measure_cpu_time(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def measure_fit(X, y, family, method="mean_field", **options):
    options |= {"family": family, "method": method, "cores": 1}
    spike_slab(X[:, :30], y, family=family, method=method)  # compiles or loads the kernels
    return measure_cpu_time(spike_slab, X, y, **options)


def has_varbvs():
    check = ["Rscript", "-e", "library(varbvs)"]
    return shutil.which("Rscript") and subprocess.run(check, capture_output=True).returncode == 0


def measure_speed(rng, family, n=1000, p=5000):
    X = simulate_genotypes(rng, n, p).astype(float)
    y, _ = simulate_outcome(rng, X, family, 20)
    alpha, mu = rng.random((p, 20)), rng.standard_normal((p, 20))
    alpha /= alpha.sum(axis=0)
    fit, seconds = measure_fit(X, y, family, alpha=alpha, mu=mu, two_stage=True)
    print(f"{n} x {p}, {family}, {fit.iterations.sum()} iterations")
    print(f"jagslite: {seconds:.2f} s of CPU time")
    if not has_varbvs():
        print("R's varbvs is not installed, so there is nothing to compare with.")
        return
    with tempfile.TemporaryDirectory() as directory:
        for name, array in dict(X=X, y=y, alpha=alpha, mu=mu).items():
            array.T.tofile(Path(directory, name))
        Path(directory, "fit.R").write_text(VARBVS)
        command = ["Rscript", "fit.R", str(n), str(p), family]
        version = subprocess.check_output(command, cwd=directory, text=True)
        (varbvs_seconds,), logw, pip = np.split(np.fromfile(Path(directory, "result")), [1, 21])
    print(
        f"varbvs {version}: {varbvs_seconds:.2f} s of CPU time, "
        f"{varbvs_seconds / seconds:.1f} times as long"
    )
    print(
        f"largest differences: {np.abs(pip - fit.pip).max():.1e} in pip, "
        f"{np.abs(logw - fit.logw).max():.1e} in logw"
    )


def measure_memory(rng, family, n=5000, p=100_000, method="mcmc"):
    import resource  # Windows has none

    X = simulate_genotypes(rng, n, p)
    y, _ = simulate_outcome(rng, X, family, 20)
    # Later iterations of the mean-field method allocate no more.
    options = {"maxiter": 3} if method == "mean_field" else {}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit, seconds = measure_fit(X, y, family, method, seed=1, **options)
    fit.summary()
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{n} x {p} int8 ({X.nbytes / 1e9:.2f} GB), {family}, {method}")
    print(f"{seconds:.0f} s of CPU time; peak memory {peak / 1e9:.2f} GB")


def measure_inputs(rng, family, n=1000, p=5000):
    from bed_reader import to_bed
    from scipy import sparse

    X = simulate_genotypes(rng, n, p)
    y, _ = simulate_outcome(rng, X, family, 20)
    missing = np.where(rng.random(X.shape) < 0.02, np.nan, X)
    with tempfile.TemporaryDirectory() as directory:
        to_bed(path := Path(directory, "study.bed"), missing)
        inputs = {
            "genotypes": X,
            "2% missing": missing,
            "PLINK file": path,
            "continuous": X + rng.normal(0, 0.1, X.shape),
            "sparse, 1% stored": sparse.random_array((n, p), density=0.01, rng=rng),
        }
        for name, values in inputs.items():
            options = {"family": family, "method": "mean_field", "impute": "mean", "cores": 1}
            spike_slab(values, y, log10odds=-3, **options)
            fit, seconds = measure_cpu_time(spike_slab, values, y, seed=1, **options)
            print(f"{name}: {seconds:.2f} s of CPU time, {fit.iterations.sum()} iterations")


def build_model_text(link="ilogit", indicator="g[j]", cell_prior=""):
    return f"""model {{
      for (i in 1:n) {{ y[i] ~ dbern({link}(a + inprod(X[i, ], beta))); {cell_prior} }}
      for (j in 1:p) {{ g[j] ~ dbern(0.002); b[j] ~ dnorm(0, 1); beta[j] <- {indicator} * b[j] }}
      a ~ dflat()
    }}"""


def measure_model(rng, _, n=1000, p=5000):
    X = simulate_genotypes(rng, n, p).astype(float)
    y, _ = simulate_outcome(rng, X, "binomial", 10)
    data, priors = {"X": X, "y": y, "n": n, "p": p}, {"log10odds": np.log10(2 / 998), "sa": 1}
    for method, repeat_count in (("mean_field", 6), ("mcmc", 2)):
        options = {"method": method, "seed": 1, "cores": 1}
        times = [
            (
                measure_cpu_time(variational, build_model_text(), data, **options)[1],
                measure_cpu_time(spike_slab, X, y, **priors, **options)[1],
            )
            for _ in range(repeat_count)
        ]
        text, arrays = np.median(times[1:], axis=0)
        print(f"{method}: {text:.3f} s against {arrays:.3f} s, {text / arrays:.2f} times")


def measure_exact(rng, _, n=1000, p=500):
    X = simulate_genotypes(rng, n, p, block_size=1).astype(float)
    y, _ = simulate_outcome(rng, X, "binomial", 5)
    missing = np.where(rng.random(X.shape) < 0.02, np.nan, X)
    cases = {
        "logit": (build_model_text(), X),
        "probit": (build_model_text(link="phi"), X),
        "groups of 5": (build_model_text(indicator="g[trunc((j + 4) / 5)]"), X),
        "2% missing": (
            build_model_text(cell_prior="for (j in 1:p) { X[i, j] ~ dbin(0.3, 2) }"),
            missing,
        ),
    }
    for name, (text, values) in cases.items():
        data = {"X": values, "y": y, "n": n, "p": p}
        model = Model(text, data, chains=1, seed=1, cores=1, progress=False)
        model.update(200)
        _, seconds = measure_cpu_time(model.update, 1000)
        print(f"{name}: {seconds:.2f} ms per iteration ({model.plan['b']})")


def measure_coverage(rng, family, n=1000, p=500, repeat_count=100):
    is_covered, sizes, is_causal = [], [], []
    for seed in range(repeat_count):
        X = simulate_genotypes(rng, n, p)
        y, causal = simulate_outcome(rng, X, family, 5)
        fit = spike_slab(X, y, family=family, seed=seed)
        for credible_set in fit.credible_sets():
            is_covered.append(np.isin(credible_set.variables, causal).any())
            sizes.append(len(credible_set.variables))
        is_causal.extend(np.isin(np.flatnonzero(fit.pip > 0.95), causal))
    print(f"{repeat_count} data sets of {n} x {p}, {family}, 5 causal variables each")
    print(f"{np.mean(is_covered):.1%} of {len(is_covered)} sets contain a causal variable")
    print(f"their median size is {np.median(sizes):g}")
    print(f"{np.mean(is_causal):.1%} of {len(is_causal)} variables with pip over 0.95 are causal")


if __name__ == "__main__":
    benchmarks = {
        part.__name__.removeprefix("measure_"): part
        for part in (
            measure_speed,
            measure_memory,
            measure_inputs,
            measure_model,
            measure_exact,
            measure_coverage,
        )
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=benchmarks, nargs="?", default="speed")
    parser.add_argument("--family", choices=["binomial", "gaussian"], default="binomial")
    parser.add_argument("--n", type=int, help="observations")
    parser.add_argument("--p", type=int, help="variables")
    parser.add_argument("--method", choices=["mcmc", "mean_field"], help="for `memory` only")
    arguments = parser.parse_args()
    options = {name: value for name in ("n", "p", "method") if (value := getattr(arguments, name))}
    benchmarks[arguments.part](np.random.default_rng(1), arguments.family, **options)
