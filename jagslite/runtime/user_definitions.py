"""Transfer of a user's functions and distributions to the workers of an executor.

A worker may lack a definition or hold an older one. So each task carries the snapshots from which
the client compiled its definitions, and a worker that has other ones declares them again.
"""

import contextlib
import enum
import io
import os
import pickle
import secrets
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from jagslite.errors import Error
from jagslite.ir import operation
from jagslite.ir.expr import Primitive
from jagslite.jit.digest import JIT_OPTIONS, get_package_name, iterate_names
from jagslite.jit.snapshot import snapshot_function
from jagslite.library import custom, registry
from jagslite.library.specs import DistributionSpec
from jagslite.runtime.shared_model import UserSpec

_IMPORT_ID = secrets.token_hex(16)  # with the process ID, which a fork changes, names this process
_definition_ids: weakref.WeakKeyDictionary[UserSpec, str] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class UserDefinition(NamedTuple):
    """One use of `jagslite.function` or `jagslite.distribution`."""

    name: str
    is_distribution: bool
    definition_id: str
    client_process: tuple[int, str]
    payload: bytes | None  # the pickled declaration, or None if it cannot be pickled

    def get_registered_spec(self) -> UserSpec | None:
        find_spec = registry.find_distribution if self.is_distribution else registry.find_function
        return find_spec(self.name)

    def is_registered(self) -> bool:
        spec = self.get_registered_spec()
        return spec is not None and _definition_ids.get(spec) == self.definition_id


def serialize_definitions(specs: Iterable[UserSpec]) -> list[UserDefinition]:
    """Return `specs` in a form that can be sent to workers."""
    return [
        UserDefinition(
            spec.name,
            isinstance(spec, DistributionSpec),
            _definition_ids.setdefault(spec, secrets.token_hex(16)),
            (os.getpid(), _IMPORT_ID),
            _pickle_declaration(spec),
        )
        for spec in specs
    ]


@contextlib.contextmanager
def use_definitions(definitions: Sequence[UserDefinition]) -> Iterator[None]:
    """Register `definitions` in this worker, and raise if another task replaces one meanwhile."""
    for definition in definitions:
        with _lock:
            if not definition.is_registered():
                _register_definition(definition)
    yield
    for definition in definitions:
        if not definition.is_registered():
            raise Error(
                f"`{definition.name}` was redefined while a worker was using it",
                fix="Give different definitions different names.",
            )


def _register_definition(definition: UserDefinition) -> None:
    name = definition.name
    if definition.client_process == (os.getpid(), _IMPORT_ID):  # the registry is the user's own
        raise Error(f"`{name}` was redefined after the model was built", fix="Build it again.")
    fix = "Let it refer only to values that can be pickled and to modules that workers have."
    if definition.payload is None:
        raise Error(f"`{name}` cannot be pickled, so it cannot be sent to a worker", fix=fix)
    unpickler = pickle.Unpickler(io.BytesIO(definition.payload))
    try:
        declare, functions = unpickler.load(), unpickler.load()
    except Exception as error:  # unpickling runs imports, which may raise anything
        raise Error(f"a worker cannot unpickle `{name}`: {error}", fix=fix) from None
    for function in functions:
        snapshot_function(function)  # makes it callable from the other functions
    declare()
    spec = definition.get_registered_spec()
    assert spec is not None
    _definition_ids[spec] = definition.definition_id


def _pickle_declaration(spec: UserSpec) -> bytes | None:
    """Pickle a call that declares `spec` again, and then the user functions that it reaches."""
    declare: partial[Any]
    if isinstance(spec, DistributionSpec):
        primitive = spec.log_density
        declare = partial(
            custom.distribution,
            support=(spec.low, spec.high),
            discrete=spec.discrete,
            draw=spec.draw and _unwrap_function(spec.draw),
        )
    else:
        primitive, declare = spec.build, partial(custom.function)
    assert isinstance(primitive, Primitive)
    is_smooth = not primitive.flags & operation.DISCONTINUOUS
    buffer = io.BytesIO()
    pickler = _SnapshotPickler(buffer)
    try:
        pickler.dump(
            partial(declare, _unwrap_function(primitive), name=spec.name, smooth=is_smooth)
        )
        pickler.dump(pickler.user_functions)
    except Exception:  # a value's own reducer may raise anything
        return None
    return buffer.getvalue()


def _unwrap_function(wrapper: Any) -> Any:
    """Return the snapshot of the user's function inside the closures that `custom` builds."""
    if isinstance(wrapper, Primitive):
        return _unwrap_function(wrapper.function)
    if wrapper.__globals__ is not vars(custom):
        return wrapper
    (cell,) = wrapper.__closure__
    return _unwrap_function(cell.cell_contents)


class _SnapshotPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles enums and the snapshots of modules by value, as a worker's may be outdated."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.user_functions: list[FunctionType] = []
        self._referenced_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and value in JIT_OPTIONS:
            if get_package_name(value.__module__) != "jagslite":
                self.user_functions.append(value)
                self._referenced_names.update(iterate_names(value.__code__))
        elif isinstance(value, ModuleType) and sys.modules.get(value.__name__) is not value:
            members = {name: x for name, x in vars(value).items() if name in self._referenced_names}
            return ModuleType, (value.__name__,), members
        elif isinstance(value, enum.EnumType) and value.__members__:
            base = enum.IntEnum if issubclass(value, int) else enum.Enum
            constants: Mapping[str, enum.Enum] = value.__members__
            return base, (value.__name__, {name: x.value for name, x in constants.items()})
        return super().reducer_override(value)
