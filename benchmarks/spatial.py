"""Time each GeoBUGS prior on simulated data: `python -m benchmarks.spatial [NAME...]`.

At the default size, `spatial.exp` and `spatial.disc` need several gigabytes and tens of minutes.
"""

import argparse
import re
import time
from typing import Any

import numpy as np
from scipy import linalg, spatial

import jagslite
from benchmarks.measuring import format_number, print_heading, print_row

_COUNTS = "for (i in 1:n) { y[i] ~ dpois(20 * exp(a + u[i])) } a ~ dnorm(0, 0.01) s ~ dunif(0, 5)"
_PROCESS = "a ~ dnorm(0, 0.01) s ~ dunif(0, 5) r ~ dunif(0.02, 2)"
MODELS = {
    "car.normal": f"u[1:n] ~ car.normal(adj, w, num, pow(s, -2)) {_COUNTS}",
    "bym": f"""v[1:n] ~ car.normal(adj, w, num, pow(s, -2)) {_COUNTS}
        for (i in 1:n) {{ h[i] ~ dnorm(0, pow(r, -2)) u[i] <- v[i] + h[i] }} r ~ dunif(0, 5)""",
    "dcar_normal": f"u[1:n] ~ dcar_normal(adj, w, num, pow(s, -2)) {_COUNTS}",
    "car.proper": f"""u[1:n] ~ car.proper(rep(0, n), C, adj, num, 1 / num, pow(s, -2), r) {_COUNTS}
        r ~ dunif(min.bound(C, adj, num, 1 / num), max.bound(C, adj, num, 1 / num))""",
    "car.l1": f"u[1:n] ~ car.l1(adj, w, num, 1 / s) {_COUNTS}",
    "mv.car": """u[1:2, 1:n] ~ mv.car(adj, w, num, omega) omega[1:2, 1:2] ~ dwish(R, 2)
        for (k in 1:2) { for (i in 1:n) { pairs[k, i] ~ dpois(20 * exp(a[k] + u[k, i])) }
                         a[k] ~ dflat() }""",
    "rw2": """u[1:n] ~ car.normal(walk.adj, walk.w, walk.num, pow(s, -2)) s ~ dunif(0, 5)
        for (i in 1:n) { series[i] ~ dpois(20 * exp(a + u[i])) } a ~ dflat()""",
    "spatial.exp": f"z[1:n] ~ spatial.exp(rep(a, n), east, north, pow(s, -2), 1 / r, 1) {_PROCESS}",
    "spatial.disc": f"z[1:n] ~ spatial.disc(rep(a, n), east, north, pow(s, -2), r) {_PROCESS}",
}


def simulate_data(area_count: int) -> dict[str, Any]:
    """Return data on the Delaunay triangulation of random sites."""
    rng = np.random.default_rng(0)
    sites = rng.random((area_count, 2))
    offsets, neighbors = spatial.Delaunay(sites).vertex_neighbor_vertices
    num = np.diff(offsets)
    factor = linalg.cholesky(np.exp(-5 * spatial.distance.cdist(sites, sites)), lower=True)
    fields = 0.5 * np.array([[1, 0], [0.6, 0.8]]) @ rng.normal(size=(2, area_count)) @ factor.T
    counts = rng.poisson(20 * np.exp(fields))
    differences = np.diff(np.eye(area_count), 2, axis=0)
    walk = -differences.T @ differences
    np.fill_diagonal(walk, 0)
    return {
        "n": area_count,
        "adj": neighbors + 1,
        "num": num,
        "w": np.ones(len(neighbors)),
        "C": np.repeat(1 / num, num),
        "R": 0.1 * np.eye(2),
        "y": counts[0],
        "pairs": counts,
        "east": sites[:, 0],
        "north": sites[:, 1],
        "z": fields[0],
        "walk.adj": np.nonzero(walk)[1] + 1,
        "walk.w": walk[walk != 0],
        "walk.num": np.count_nonzero(walk, axis=1),
        "series": rng.poisson(20 * np.exp(0.5 * np.sin(np.linspace(0, 30, area_count)))),
    }


def measure_model(name: str, data: dict[str, Any], warmup: int, draws: int) -> list[str]:
    """Return the cells of one table row."""
    text, start = f"model {{ {MODELS[name]} }}", time.process_time()
    data = {key: data[key] for key in data.keys() & re.findall(r"[\w.]+", text)}
    model = jagslite.Model(text, data, chains=2, seed=1, cores=1, progress=False)
    build_seconds = time.process_time() - start
    model.update(warmup)
    fit = model.sample(draws, check=False)
    seconds = time.process_time() - start
    summary = fit.summary()
    figures = build_seconds, seconds, summary["ess_bulk"].min(), summary["r_hat"].max()
    return [name, *map(format_number, figures), str(summary["ess_bulk"].idxmin())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of {', '.join(MODELS)}")
    parser.add_argument("--areas", type=int, default=2000)
    parser.add_argument("--warmup", type=int, default=500)
    parser.add_argument("--draws", type=int, default=500, help="in each of two chains")
    options = parser.parse_args()
    data = simulate_data(options.areas)
    print_heading("Prior", "Build (CPU s)", "Total (CPU s)", "Least ESS", "R-hat", "Slowest node")
    for name in options.names or MODELS:
        print_row(measure_model(name, data, options.warmup, options.draws))


if __name__ == "__main__":
    main()
