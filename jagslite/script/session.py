"""The interpreter of command scripts. The method `_execute_<rule>` runs each grammar rule."""

import os
import secrets
from pathlib import Path

import numpy as np

from jagslite import data as data_files
from jagslite.data import Dataset, write_dump
from jagslite.dialects.detection import read_model
from jagslite.errors import Error, UsageError
from jagslite.graph.graph import Graph
from jagslite.initialization.initial_values import derive_chain_keys
from jagslite.language import parse
from jagslite.language.tree import ModelTree
from jagslite.model import Model
from jagslite.output_files import write_atomically
from jagslite.runtime import arguments
from jagslite.script.coda import iterate_elements, write_coda
from jagslite.script.monitors import MODULES, Monitor, Sampler, require_module
from jagslite.script.parser import ScriptError, parse_script
from jagslite.warning_context import collect_warnings, emit_warning

_MAX_SCRIPT_DEPTH = 20


class Session:
    """The state of a running script. Relative paths are resolved against `directory`.

    If `verbose`, it prints the lines of JAGS's output by which front ends follow a run.
    """

    def __init__(self, directory: str | os.PathLike[str] = ".", verbose: bool = False) -> None:
        self._verbose = verbose
        self._source: tuple[Path, ModelTree] | None
        self._directory, self._data = Path(directory), Dataset()
        self._seed = secrets.randbits(64)
        self._depth, self._exited = 0, False
        self._reset_model()

    def run_file(self, file: str) -> None:
        """Run the script at the path `file`."""
        if self._depth == _MAX_SCRIPT_DEPTH:
            raise UsageError(f"`run` commands are nested more than {_MAX_SCRIPT_DEPTH} deep")
        try:
            text = self._resolve_path(file).read_text(encoding="utf-8-sig", errors="replace")
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the script `{file}`: {error}") from None
        self._depth += 1
        self.run_text(text, file)
        self._depth -= 1

    def run_text(self, text: str, file: str | None = None) -> None:
        """Run the commands of `text`. `file` names the script in error messages."""
        for command in parse_script(text, file):
            if self._exited:
                return
            try:
                getattr(self, f"_execute_{command.name}")(*command.arguments, **command.options)
            except Error as error:
                if error.position:
                    raise
                raise ScriptError(error.cause, command.position, error.fix) from None

    def close(self) -> None:
        """Discard the model, which front ends take as the end of the run."""
        self._execute_model_clear()

    def _print_status(self, message: str) -> None:
        if self._verbose:
            print(message, flush=True)

    def _resolve_path(self, file: str) -> Path:
        if "\0" in file:
            raise UsageError("a file name cannot contain a null character")
        return self._directory / os.path.expanduser(file)

    # Every distribution and sampler is built in, so modules and factories have no effect.

    def _execute_load(self, module: str) -> None:
        require_module(module)

    _execute_unload = _execute_load

    def _execute_list_modules(self) -> None:
        print("\n".join(MODULES))

    def _execute_list_factories(self, type: str = "") -> None:
        print("jagslite has no factories; `samplers to` shows its plan.")

    def _execute_set_factory(self, factory: str, type: str = "") -> None:
        emit_warning(f"jagslite has no factory {factory!r}; it chooses its own samplers.")

    def _execute_set_seed(self, seed: int) -> None:
        self._seed = seed

    def _execute_model_in(self, file: str) -> None:
        self._reset_model()
        self._source = self._resolve_path(file), parse(self._resolve_path(file))

    def _execute_model_clear(self) -> None:
        if self._source:
            self._print_status("Deleting model")
        self._reset_model()

    def _reset_model(self) -> None:
        self._source = None
        self._compiled: tuple[Graph, Dataset] | None = None
        self._inits: list[Dataset] = []
        self._sampler: Sampler | None = None
        self._monitors: dict[tuple[str, str], Monitor] = {}

    def _execute_data_in(self, file: str) -> None:
        self._data = _merge_datasets(self._data, data_files.load(self._resolve_path(file)))

    def _execute_data_to(self, file: str) -> None:
        """Write the data, including the results of the data block if the model is compiled."""
        values = dict(self._data.values)
        if self._compiled:
            graph = self._sampler.model.graph if self._sampler else self._compiled[0]
            values |= {name: a.data for name, a in graph.arrays.items() if a.data is not None}
        write_dump(values, self._resolve_path(file))

    def _execute_data_clear(self) -> None:
        self._data = Dataset()

    def _execute_compile(self, nchains: int = 1) -> None:
        if self._source is None:
            raise UsageError("there is no model to compile", fix="Read one with `model in`.")
        chains = arguments.validate_count("nchains", nchains, 1, arguments.MAX_CHAINS)
        key = derive_chain_keys(self._seed, [])[0]
        with collect_warnings():  # `initialize` builds the model again, and emits them
            reading = read_model(self._source[1], self._data, "auto", key)
        self._compiled, self._inits = (reading.graph, reading.data), [Dataset()] * chains
        self._sampler, self._monitors = None, {}

    def _select_chains(self, chain: int | None) -> range:
        if not self._compiled:
            raise UsageError("the model is not compiled yet", fix="Put `compile` before this.")
        if chain and chain > len(self._inits):
            raise UsageError(f"there is no chain {chain}: the model has {len(self._inits)}")
        return range(chain - 1, chain) if chain else range(len(self._inits))

    def _execute_parameters_in(self, file: str, chain: int | None = None) -> None:
        chains = self._select_chains(chain)
        if self._sampler:
            raise UsageError(
                "the model is already initialised", fix="Read initial values before `initialize`."
            )
        initial_values = data_files.load(self._resolve_path(file))
        for k in chains:
            self._inits[k] = _merge_datasets(self._inits[k], initial_values)

    def _execute_parameters_to(self, file: str, chain: int = 1) -> None:
        (k,) = self._select_chains(chain)
        values = {
            name: each[k] for name, each in self._execute_initialize().get_parameters().items()
        }
        write_dump(values, self._resolve_path(file))

    def _execute_initialize(self) -> Sampler:
        if self._sampler is None:
            chains = len(self._select_chains(None))
            assert self._source and self._compiled
            is_seeded = all(inits.settings.keys() - {".RNG.name"} for inits in self._inits)
            seed = None if is_seeded else self._seed
            model = Model(self._source[0], self._compiled[1], self._inits, chains, seed)
            self._sampler = Sampler(model)
        return self._sampler

    def _execute_update(self, iterations: int, by: int = 1) -> None:
        self._run_iterations(iterations, "Updating")

    def _execute_adapt(self, iterations: int, by: int = 1) -> None:
        self._run_iterations(iterations, "Adapting")

    def _run_iterations(self, iterations: int, activity: str) -> None:
        sampler = self._execute_initialize()
        self._print_status(f"{activity} {iterations}")
        sampler.update(iterations, list(self._monitors.values()))

    def _execute_monitor(self, node: str, thin: int = 1, type: str = "trace") -> None:
        sampler, node = self._execute_initialize(), "".join(node.split())
        if node == "popt" and node not in sampler.model.graph.arrays:  # runjags adds it to `pD`
            emit_warning("`popt` is not supported, so it is not monitored. A fit has `loo()`.")
            return
        monitor = sampler.create_monitor(node, type, thin)
        try:
            sampler.model.values("deviance" if monitor.is_pooled else node)
        except UsageError as error:  # JAGS continues, and old scripts rely on it
            emit_warning(str(error))
        else:
            self._monitors.setdefault((node, type), monitor)

    def _execute_monitor_clear(self, node: str, type: str = "trace") -> None:
        if not self._monitors.pop(("".join(node.split()), type), None):
            emit_warning(f"`{node}` has no monitor to clear.")

    def _execute_coda(self, node: str, stem: str = "CODA") -> None:
        requested = "".join(node.split())
        selected = [m for m in self._monitors.values() if requested in ("*", m.node) and m.count]
        if not selected:
            emit_warning(f"`coda {node}` wrote nothing, as no such monitor has draws.")
        write_coda(
            selected,
            lambda ending: self._resolve_path(stem + ending),
            len(self._select_chains(None)),
        )

    def _execute_monitors_to(self, file: str, type: str = "trace") -> None:
        selected = [m for m in self._monitors.values() if m.kind == type and m.count]
        values = {m.node: np.array([draws.T for _, draws in iterate_elements(m)]) for m in selected}
        write_dump(values, self._resolve_path(file))

    def _execute_samplers_to(self, file: str) -> None:
        rows = enumerate(self._execute_initialize().model.plan, start=1)
        text = "".join(f"{k}\t{row.sampler}\t{row.nodes}\n" for k, row in rows)
        with write_atomically(self._resolve_path(file)) as path:
            path.write_text(text, encoding="utf-8")

    def _execute_run(self, file: str) -> None:
        self.run_file(file)

    def _execute_cd(self, directory: str) -> None:
        if not os.path.isdir(self._resolve_path(directory)):
            raise UsageError(f"there is no directory `{directory}`")
        self._directory = self._resolve_path(directory)

    def _execute_pwd(self) -> None:
        print(self._directory.resolve())

    def _execute_dir(self) -> None:
        print("\n".join(sorted(path.name for path in self._directory.glob("*"))))

    def _execute_exit(self) -> None:
        self._exited = True


def _merge_datasets(old: Dataset, new: Dataset) -> Dataset:
    """Return `old` updated by `new`, whose entries replace those of the same name."""
    merged = Dataset(settings=old.settings | new.settings)
    merged.winbugs_formats = old.winbugs_formats + new.winbugs_formats
    replaced = new.values.keys() | new.unreadable.keys()
    for dataset, skipped in ((old, replaced), (new, set())):
        for name in dataset.values:
            if name not in skipped:
                merged.set_entry(name, dataset.get_entry(name))
        merged.unreadable |= {k: v for k, v in dataset.unreadable.items() if k not in skipped}
    return merged
