"""Check many random models: `python -m tests.random_models.fuzz --count 2000 [--jags | --hard]`."""

import argparse
import faulthandler
import sys
import traceback
from collections import Counter, defaultdict

import numpy as np

from tests.random_models.checks import check_case
from tests.random_models.generator import generate_case
from tests.random_models.hard_cases import Outcome, check_hard_case
from tests.random_models.hard_generator import generate_hard_case, get_family_name

_TIMEOUT_SECONDS = 45  # for one model; exceeding it ends the run


def iterate_with_timeout(seeds):
    for seed in seeds:
        print(seed, end=": ", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
        yield seed
    faulthandler.cancel_dump_traceback_later()


def check_general_models(seeds, uses_jags):
    """Print each failure and the counts, and return whether any model failed."""
    counts = Counter()
    for seed in iterate_with_timeout(seeds):
        case = generate_case(seed)
        try:
            errors, methods = check_case(case, seed, uses_jags)
        except Exception as error:
            errors, methods = ["".join(traceback.format_exception(error, limit=-3))], []
        print(", ".join(methods), file=sys.stderr)
        counts.update(["models", *(f"compared with {name}" for name in methods)])
        if errors:
            counts["with errors"] += 1
            print(f"seed {seed}", *errors, case.text, "", sep="\n", flush=True)
    print(", ".join(f"{count} {label}" for label, count in counts.items()))
    return bool(counts["with errors"])


def check_hard_models(seeds, **options):
    """Print each failure and the count of each `Outcome`, and return whether any model failed."""
    counts = defaultdict(Counter)
    for seed in iterate_with_timeout(seeds):
        case, family = generate_hard_case(seed), get_family_name(seed)
        outcome, messages = check_hard_case(case, seed, **options)
        print(f"{family}, {outcome.value}", file=sys.stderr)
        counts[family][outcome] += 1
        if outcome is not Outcome.RIGHT:
            data = {name: np.asarray(value).tolist() for name, value in case.data.items()}
            header = f"seed {seed}, {family}: {outcome.value}"
            print(header, *messages, case.text, data, "", sep="\n", flush=True)
    counts["total"] = total = sum(counts.values(), Counter())
    for family, outcomes in counts.items():
        print(f"{family}:", ", ".join(f"{outcomes[each]} {each.value}" for each in Outcome))
    return total[Outcome.RIGHT] < len(seeds)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--step", type=int, default=1, help="the difference between seeds")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--jags", action="store_true", help="compare with JAGS as well")
    mode.add_argument(
        "--hard", action="store_true", help="use multimodal, indicator and latent count models"
    )
    parser.add_argument("--samplers", help="with --hard, passed to jagslite.sample")
    parser.add_argument("--cores", type=int, help="with --hard, passed to jagslite.sample")
    options = parser.parse_args(arguments)
    faulthandler.enable()
    seeds = range(options.first, options.first + options.count * options.step, options.step)
    if options.hard:
        return check_hard_models(seeds, samplers=options.samplers, cores=options.cores)
    return check_general_models(seeds, options.jags)


if __name__ == "__main__":
    sys.exit(main())
