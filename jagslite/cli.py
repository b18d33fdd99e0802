"""The `jagslite` command."""

import argparse
import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jagslite
from jagslite import resources
from jagslite.errors import Error, UsageError, format_suggestion
from jagslite.runtime.arguments import validate_output_path

_CONTINUATION_OPTIONS = (
    "draws",
    "ess",
    "max_seconds",
    "checkpoint",
    "checkpoint_seconds",
    "cores",
    "progress",
)
_NEW_RUN_OPTIONS = (
    "monitor",
    "moments",
    "inits",
    "chains",
    "warmup",
    "thin",
    "seed",
    "samplers",
    "dialect",
)
_VARIATIONAL_OPTIONS = ("dialect", "seed", "cores", "progress")
_OUTPUT_OPTIONS = ("output", "save", "report")
_REPORT_OPTIONS = ("report_names", "criteria")
_COMMANDS = ("run", "check", "example", "resume", "script")
_INTERRUPTED_STATUS = 130  # as shells report Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments `argv`, and return its exit status."""
    options = _parse_jags_arguments(argv) or vars(_build_parser().parse_args(argv))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_message(f"warning: {message}")
        try:
            options.pop("action")(options)
        except Error as error:
            _print_message(f"error: {error}")
            return 1
        except KeyboardInterrupt:
            _print_message("interrupted")
            return _INTERRUPTED_STATUS
        except BrokenPipeError:  # as in `jagslite run ... | head`
            return 1
    return 0


def _parse_jags_arguments(argv: Sequence[str] | None) -> dict[str, Any] | None:
    """Return the options if the command is called as JAGS is: with only a script, or one piped."""
    match sys.argv[1:] if argv is None else list(argv):
        case [file] if file not in _COMMANDS and os.path.isfile(file):
            return {"action": _run_as_jags, "file": file}
        case [] if argv is None and not sys.stdin.isatty() and (text := sys.stdin.read()):
            return {"action": _run_as_jags, "text": text}
    return None


def _print_message(message: str) -> None:
    print(f"jagslite: {message}", file=sys.stderr)


def _select_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _run_model(options: dict[str, Any]) -> None:
    model, data = Path(options["model"]), options.get("data")
    if options.get("method") == "variational":
        for name in _select_options(
            options,
            *_CONTINUATION_OPTIONS,
            *_NEW_RUN_OPTIONS,
            *_OUTPUT_OPTIONS,
            *_REPORT_OPTIONS,
            "plot",
        ):
            if name not in _VARIATIONAL_OPTIONS:
                raise UsageError(
                    f"--{name.replace('_', '-')} does not go with --method variational"
                )
        import pandas as pd

        with pd.option_context("display.float_format", "{:.4g}".format):
            print(
                jagslite.variational(model, data, **_select_options(options, *_VARIATIONAL_OPTIONS))
            )
        return
    _check_outputs(options)
    if len(options.get("inits", ())) > 1:
        options.setdefault("chains", len(options["inits"]))
    _write_results(
        jagslite.sample(
            model, data, **_select_options(options, *_NEW_RUN_OPTIONS, *_CONTINUATION_OPTIONS)
        ),
        options,
    )


def _resume_run(options: dict[str, Any]) -> None:
    _check_outputs(options)
    _write_results(
        jagslite.resume(options["file"], **_select_options(options, *_CONTINUATION_OPTIONS)),
        options,
    )


def _check_outputs(options: dict[str, Any]) -> None:
    for name, path in _select_options(options, *_OUTPUT_OPTIONS).items():
        validate_output_path(name, path)
    if "report" not in options and _select_options(options, *_REPORT_OPTIONS):
        raise UsageError("--report-names and --criteria need --report")
    if "plot" in options:
        options["plot"] = [_parse_plot(words) for words in options["plot"]]
    if "report" in options or "plot" in options:
        from jagslite.extras import import_optional_module

        import_optional_module("matplotlib", "plot")


def _parse_plot(words: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of `Fit.plot` for `--plot KIND FILE OPTION=VALUE ...`."""
    from jagslite.results.plotting.dispatch import validate_plot

    if len(words) < 2 or not all("=" in word for word in words[2:]):
        raise UsageError(f"--plot takes KIND FILE [OPTION=VALUE ...], not `{' '.join(words)}`")
    kind, path, *settings = words
    validate_output_path("plot", path)
    options: dict[str, Any] = {}
    for name, _, text in (setting.partition("=") for setting in settings):
        try:
            options[name] = json.loads(text)
        except ValueError:
            options[name] = _parse_node_list(text) if name == "names" else text
    validate_plot(kind, options.keys() - {"names"})
    return {"kind": kind, "path": path, **options}


def _write_results(fit: "jagslite.Fit", options: dict[str, Any]) -> None:
    """Write the files before printing the summary, so that a closed pipe loses no draws."""
    try:
        if "save" in options:
            fit.save(options["save"])
        if "output" in options:
            fit.to_csv(options["output"])
        if "report" in options:
            source = Path(options.get("model") or options["file"])
            fit.report(
                options["report"],
                options.get("title", source.name),
                names=options.get("report_names"),
                criteria=options.get("criteria"),
            )
        for arguments in options.get("plot", ()):
            fit.plot(**arguments)
    finally:
        print(fit)


def _check_model(options: dict[str, Any]) -> None:
    inits = options.get("inits", [])
    chains = len(inits) if len(inits) > 1 else 1
    model = jagslite.Model(
        Path(options["model"]),
        options.get("data"),
        inits or None,
        chains,
        seed=0,
        **_select_options(options, "dialect", "samplers"),
    )
    counts = ", ".join(f"{count:,} {kind}" for kind, count in model.graph.counts().items())
    print(f"No errors found. Nodes: {counts}.\n\n{model.plan}")


def _run_example(options: dict[str, Any]) -> None:
    examples = {
        file.parent.name: json.loads(file.read_text(encoding="utf-8"))
        for file in sorted(resources.folder("models").glob("*/example.json"))
    }
    name = options.get("name")
    if name is None:
        width = max(map(len, examples))
        print(
            "\n".join(f"{key:{width}}  {metadata['title']}" for key, metadata in examples.items())
        )
        return
    if name not in examples:
        fix = format_suggestion(name, examples) or "`jagslite example` lists them."
        raise UsageError(f"there is no example `{name}`", fix=fix)
    directory, metadata = resources.folder("models") / name, examples[name]
    print(f"{metadata['title']}\nThe model and its simulated data are in {directory}\n", flush=True)
    defaults = {"model": directory / "model.bug", "data": directory / "data.R", "seed": 1}
    if options.get("method") != "variational":
        defaults |= _select_options(metadata, "monitor", "title")
    _run_model(defaults | options)


def _run_script(options: dict[str, Any]) -> None:
    from jagslite.script.session import Session

    if options["file"] == "-":
        Session().run_text(sys.stdin.read())
    else:
        Session().run_file(options["file"])


def _run_as_jags(options: dict[str, Any]) -> None:
    from jagslite.script.monitors import JAGS_VERSION
    from jagslite.script.session import Session

    # runjags reads the version of JAGS from the fourth word.
    print(
        f"Welcome to JAGS-compatible {JAGS_VERSION} (jagslite {jagslite.__version__})", flush=True
    )
    with contextlib.closing(Session(verbose=True)) as session:
        if "file" in options:
            session.run_file(options["file"])
        else:
            session.run_text(options["text"])


def _parse_node_list(text: str) -> list[str]:
    """Split `a,b[1,2]` at the commas outside brackets."""
    return [name.strip() for name in re.split(r",(?![^\[]*\])", text) if name.strip()]


def _parse_integer(text: str) -> int:
    """Parse an integer, which may be written as a float such as 1e4."""
    try:
        if text.isdigit() or float(text).is_integer():
            return int(text) if text.isdigit() else int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"`{text}` is not an integer")


def _build_parser() -> argparse.ArgumentParser:
    def create_group() -> argparse.ArgumentParser:
        return argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)

    integer_option: dict[str, Any] = {"type": _parse_integer, "metavar": "N"}
    seconds_option: dict[str, Any] = {"type": float, "metavar": "S"}
    nodes_option: dict[str, Any] = {
        "type": _parse_node_list,
        "action": "extend",
        "metavar": "NODES",
    }
    file_option: dict[str, Any] = {"metavar": "FILE"}
    inputs, compilation, new_run, continuation = (create_group() for _ in range(4))

    inputs.add_argument("model", metavar="MODEL", help="a file in the BUGS language")
    inputs.add_argument(
        "--data", action="append", **file_option, help="repeat it to merge several files"
    )

    add_option = compilation.add_argument
    add_option(
        "--inits",
        action="append",
        **file_option,
        help="initial values: give it once, or once per chain",
    )
    add_option(
        "--dialect",
        choices=["auto", "jags", "openbugs", "nimble"],
        help="the dialect of BUGS; WinBUGS is openbugs (default: the one that the files show)",
    )
    add_option(
        "--samplers",
        choices=["auto", "gibbs", "tempering"],
        help="gibbs uses only Gibbs and slice sampling; tempering crosses between separate modes",
    )

    add_option = new_run.add_argument
    add_option(
        "--monitor", **nodes_option, help="what to keep, such as a,b[2,] (default: the parameters)"
    )
    add_option(
        "--moments", **nodes_option, help="nodes of which to keep only the mean and variance"
    )
    add_option("--chains", **integer_option, help="default: 4, or one for each of several --inits")
    add_option(
        "--warmup", **integer_option, help="iterations before the first draw (default: 1000)"
    )
    add_option("--thin", **integer_option, help="iterations per draw (default: 1)")
    add_option("--seed", **integer_option, help="makes the run repeatable")
    add_option(
        "--method", choices=["mcmc", "variational"], help="variational is for spike-and-slab models"
    )

    add_option = continuation.add_argument
    add_option(
        "--draws", **integer_option, help="draws to keep per chain (default for a new run: 1000)"
    )
    add_option(
        "--ess", type=float, metavar="N", help="continue until converged with N effective draws"
    )
    add_option("--max-seconds", **seconds_option, help="stop after this long")
    add_option("--cores", **integer_option, help="threads (default: all cores)")
    add_option("--progress", action=argparse.BooleanOptionalAction, help="default: on long runs")
    add_option("--output", "--csv", "-o", **file_option, help="write the draws as CSV")
    add_option("--report", **file_option, help="write one self-contained HTML page")
    add_option("--report-names", **nodes_option, help="the nodes that the report shows")
    add_option(
        "--criteria",
        action="append",
        choices=["dic", "waic", "loo"],
        help="one for the report to state; repeat it for several (default: dic and waic)",
    )
    add_option(
        "--plot",
        action="append",
        nargs="+",
        metavar=("KIND FILE", "OPTION=VALUE"),
        help="write a figure, as in: --plot curve fit.png names=y x=age; repeat it for several",
    )
    add_option("--save", **file_option, help="save the fit, for `jagslite resume` or jagslite.load")
    add_option(
        "--checkpoint", **file_option, help="save the run periodically, for `jagslite resume`"
    )
    add_option("--checkpoint-seconds", **seconds_option, help="how often (default: 60)")

    parser = argparse.ArgumentParser(
        "jagslite",
        description="Run BUGS and JAGS models.",
        epilog="`jagslite FILE` runs a script as `jags FILE` does, for runjags and matjags.",
    )
    parser.add_argument("--version", action="version", version=f"jagslite {jagslite.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, action: Any, summary: str, *parents: argparse.ArgumentParser
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            parents=parents,
            argument_default=argparse.SUPPRESS,
        )
        subparser.set_defaults(action=action)
        return subparser

    sampling = compilation, new_run, continuation
    add_command("run", _run_model, "sample a model and print the summary", inputs, *sampling)
    add_command(
        "check", _check_model, "report errors, node counts and the plan", inputs, compilation
    )
    example = add_command("example", _run_example, "run a shipped example, or list them", *sampling)
    example.add_argument("name", nargs="?")
    resume = add_command(
        "resume", _resume_run, "continue a saved fit or a checkpoint", continuation
    )
    resume.add_argument("file", **file_option)
    script = add_command("script", _run_script, "run a JAGS command script; - is standard input")
    script.add_argument("file", **file_option)
    return parser
