"""Draws from the `jags` program, without its glm module, whose Poisson update is approximate."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np


def _format_dump(arrays):
    lines = []
    for name, array in arrays.items():
        numbers = ", ".join("NA" if np.isnan(x) else repr(x) for x in array.ravel("F").tolist())
        extents = ", ".join(map(str, array.shape))
        lines.append(f"{name} <- structure(c({numbers}), .Dim = c({extents}))\n")
    return "".join(lines)


def sample_with_jags(case, elements, seed, multiplier):
    """Return (element, chain, draw) values of `elements`, or None if JAGS cannot run `case`."""
    draws, thin = 500 * min(multiplier, 8), 2 * max(multiplier // 8, 1)
    names = dict.fromkeys(name for name, _ in elements)
    commands = ["model in text", "data in values", "compile, nchains(2)"]
    commands += [f"parameters in start{chain}, chain({chain})" for chain in (1, 2)]
    commands += ["initialize", "update 1000", *(f"monitor {name}, thin({thin})" for name in names)]
    commands += [f"update {draws * thin}", "coda *", "exit\n"]
    files = {"text": case.text + "\n", "values": _format_dump(case.data)}
    files["script"] = "\n".join(commands)
    for chain in (1, 2):
        rng_settings = (
            f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {2 * seed + chain}\n'
        )
        files[f"start{chain}"] = _format_dump(case.inits) + rng_settings
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for file, text in files.items():
            (directory / file).write_text(text)
        try:
            subprocess.run(["jags", "script"], cwd=directory, capture_output=True, check=True)
            index = (directory / "CODAindex.txt").read_text().splitlines()
            chains = [
                np.loadtxt(directory / f"CODAchain{chain}.txt", usecols=1) for chain in (1, 2)
            ]
        except (subprocess.CalledProcessError, FileNotFoundError):
            return None
    starts = {label: int(offset) - 1 for label, offset, _ in map(str.split, index)}
    labels = [f"{name}[{','.join(str(i + 1) for i in index)}]" for name, index in elements]
    offsets = [starts.get(label, starts.get(label.split("[")[0])) for label in labels]
    return np.array([[chain[offset : offset + draws] for chain in chains] for offset in offsets])
