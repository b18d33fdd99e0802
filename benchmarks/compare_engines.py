"""Compare jagslite with JAGS, and with PyMC's nutpie sampler, on the example models.

The measure is the minimum bulk ESS of any monitored element per second, on one core, from two
chains with 1,000 warm-up iterations. jagslite and JAGS are timed from the model's text to the last
draw; nutpie's time excludes compilation. An engine that is not installed is skipped.
"""

import argparse
import contextlib
import statistics
import subprocess
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks import engines
from benchmarks.engines import Result
from benchmarks.measuring import (
    Example,
    find_examples,
    format_number,
    print_heading,
    print_row,
    use_one_core,
)
from jagslite.extras import import_optional_module

JAGSLITE = "jagslite"
PEERS = {"faster JAGS": ("JAGS", "JAGS glm"), "nutpie": ("nutpie",)}
_MIN_DRAWS, _MAX_DRAWS = 2000, 10_000
_MAX_Z_SCORE = 5  # Monte Carlo standard errors

Results = Mapping[str, Result]


def choose_draw_count(example: Example) -> int:
    """Return the number of draws per chain that JAGS makes in two seconds, within limits."""
    pilot = engines.run_jags(example, 400, warmup=200)
    seconds_per_iteration = (pilot.seconds - pilot.build_seconds) / (600 * engines.CHAINS)
    return int(np.clip(2 / seconds_per_iteration, _MIN_DRAWS, _MAX_DRAWS))


def run_engines(
    example: Example, engine_names: Sequence[str], draw_count: int | None
) -> dict[str, Result]:
    draw_count = draw_count or (
        choose_draw_count(example) if "JAGS" in engine_names else _MAX_DRAWS
    )
    results = {JAGSLITE: engines.run_jagslite(example, draw_count)}
    if "JAGS" in engine_names:
        results["JAGS"] = engines.run_jags(example, draw_count)
        with contextlib.suppress(subprocess.CalledProcessError):  # glm fails on some models
            results["JAGS glm"] = engines.run_jags(example, draw_count, glm=True)
    if "nutpie" in engine_names:
        from benchmarks.pymc_ports import PORTS

        if port := PORTS.get(example.directory.name):
            results["nutpie"] = engines.run_nutpie(port, example.data, example.monitor, draw_count)
    return results


def compute_speedup(results: Results, peer: str) -> float | None:
    rates = [results[engine].rate for engine in PEERS[peer] if engine in results]
    return results[JAGSLITE].rate / max(rates) if rates else None


def format_cells(results: Results, engine_names: Sequence[str], peers: Sequence[str]) -> list[str]:
    """Return each engine's rate and build time, then jagslite's speed-ups, in bold if below 1."""
    row = []
    for engine in engine_names:
        if result := results.get(engine):
            is_different = result.compute_max_z_score(results[JAGSLITE]) > _MAX_Z_SCORE
            build = format_number(1000 * result.build_seconds)
            row.append(f"{format_number(result.rate)} ({build} ms){' †' if is_different else ''}")
        else:
            row.append("–")
    for peer in peers:
        speedup = compute_speedup(results, peer)
        row.append(
            "–" if speedup is None else f"{speedup:.1f}" if speedup >= 1 else f"**{speedup:.2f}**"
        )
    return row


def plot_rates(table: Mapping[str, Results], engine_names: Sequence[str], path: str) -> None:
    names = sorted(table, key=lambda name: table[name][JAGSLITE].rate)
    size = (7.5, 1.2 + 0.27 * len(names))
    figure = import_optional_module("matplotlib.figure", "plot").Figure(
        figsize=size, layout="constrained"
    )
    axes = figure.subplots()
    for engine, marker in zip(engine_names, "osD^", strict=False):
        rates = [table[name][engine].rate if engine in table[name] else np.nan for name in names]
        axes.plot(rates, range(len(names)), marker, label=engine, alpha=0.85)
    axes.set_yticks(range(len(names)), names)
    axes.set(xscale="log", xlabel="minimum effective draws per second, on one core")
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engine_names), frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    examples_by_name = {
        name: example
        for name, example in find_examples().items()
        if example.details.get("runs_in_jags", True)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", help=f"any of {', '.join(examples_by_name)} (default: all)"
    )
    parser.add_argument("--draws", type=int, help="per chain (default: 2 s of JAGS's, or 10,000)")
    parser.add_argument("--without", action="append", choices=["jags", "nutpie"], default=[])
    parser.add_argument("--plot", metavar="IMAGE", help="also plot the rates")
    options = parser.parse_args()
    if unknown := set(options.models) - set(examples_by_name):
        parser.error(f"no example is called {', '.join(sorted(unknown))}")
    if not use_one_core():
        print("This system cannot pin a process; each engine is only asked to use one thread.\n")

    engine_names = [JAGSLITE]
    if "jags" not in options.without and engines.has_jags():
        engine_names += PEERS["faster JAGS"]
    if "nutpie" not in options.without and engines.has_nutpie():
        engine_names += PEERS["nutpie"]
    peers = [peer for peer, members in PEERS.items() if members[0] in engine_names]

    print_heading("model", *engine_names, *(f"× {peer}" for peer in peers))
    table = {}
    for name in options.models or examples_by_name:
        table[name] = run_engines(examples_by_name[name], engine_names, options.draws)
        print_row([name, *format_cells(table[name], engine_names, peers)])
    print(
        "\nEffective draws per second, with the time to build or compile. Bold: jagslite is slower."
    )
    print("† marks draws that differ from jagslite's by more than Monte Carlo error.\n")
    for peer in peers:
        if speedups := list(
            filter(None, (compute_speedup(results, peer) for results in table.values()))
        ):
            mean = statistics.geometric_mean(speedups)
            print(
                f"- {mean:.1f} × {peer} (geometric mean of {len(speedups)}), "
                f"minimum {min(speedups):.2f}"
            )
    if options.plot:
        plot_rates(table, engine_names, options.plot)


if __name__ == "__main__":
    main()
