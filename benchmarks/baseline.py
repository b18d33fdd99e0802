"""Record the plans, seeded draws and timings of the example models, or compare with a record.

A refactoring must leave every plan and every digest of draws unchanged. Draws depend on the
processor, so a record is valid only on the machine that wrote it.
"""

import argparse
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import jagslite
from benchmarks.measuring import (
    Example,
    find_examples,
    measure_time,
    print_heading,
    print_row,
    use_one_core,
)


def measure_example(example: Example, samplers: str, repeat_count: int) -> dict[str, Any]:
    """Return the plan, a digest of seeded draws and the shortest time of `repeat_count` runs."""
    arguments = example.text, example.data, example.monitor
    runs = [
        measure_time(lambda: jagslite.sample(*arguments, seed=1, samplers=samplers, progress=False))
        for _ in range(repeat_count)
    ]
    fit = runs[0][0]
    draws = b"".join(fit[name].tobytes() for name in example.monitor)
    plan = jagslite.Model(example.text, example.data, seed=1, samplers=samplers).plan
    return {
        "plan": [[row.nodes, row.sampler] for row in plan],
        "digest": hashlib.sha256(draws).hexdigest(),
        "seconds": min(seconds for _, seconds in runs),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("path", type=Path, help="the JSON file of the record")
    parser.add_argument("--repeat-count", type=int, default=3)
    arguments = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", jagslite.ConvergenceWarning)
    current = {
        f"{name} ({samplers})": measure_example(example, samplers, arguments.repeat_count)
        for name, example in find_examples().items()
        for samplers in ("auto", "gibbs")
    }
    if arguments.action == "record":
        arguments.path.write_text(json.dumps(current, indent=1), encoding="utf-8")
        return 0
    recorded = json.loads(arguments.path.read_text(encoding="utf-8"))
    print_heading("model", "plan", "draws", "time ratio")
    has_changed = False
    for name, result in current.items():
        changes = [result[key] != recorded[name][key] for key in ("plan", "digest")]
        ratio = result["seconds"] / recorded[name]["seconds"]
        print_row([name, *("changed" if change else "same" for change in changes), f"{ratio:.2f}"])
        has_changed |= any(changes)
    return has_changed


if __name__ == "__main__":
    raise SystemExit(main())
