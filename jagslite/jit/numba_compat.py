"""Every use of Numba's private APIs, each with a fallback that uses only public ones.

| Private API | Purpose | Fallback |
| --- | --- | --- |
| `CFunc`, `_cache`, `CompileResult` | jagslite's on-disk cache | compile in each process |
| `Compiler`, `JITCodeLibrary` | compile helpers only to LLVM IR | Numba's default pipeline |
| `PassManager`, `Lower`, `types.Function` | skip redundant work | Numba's default pipeline |
| `rtsys` | load cached code without Numba's registries | compile in each process |
| `make_array`, `populate_array` | array views of registers | `numba.carray` |
| the typing and lowering registries | detect third-party overloads | do not cache user code |

The private APIs are used only if they can be imported and pass a self-test. The fallbacks take
longer to compile. They use the same random streams and formulas, but LLVM may order a `reassoc`
sum differently, so results can differ by rounding, as they do between processors.
"""

import contextlib
import ctypes
import functools
import gc
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import models, overload, register_jitable, register_model

from jagslite.jit import cache
from jagslite.jit.digest import compute_digest, describe_type, get_package_name, hash_description
from jagslite.jit.pointers import FLOATS, INT64, INTS, build_tuple, intrinsic, offset_pointer
from jagslite.jit.scalar_builtins import SCALAR_BUILTINS, find_intrinsic

FALLBACK_NOTICE = (
    f"jagslite: the kernel cache does not work with Numba {numba.__version__}, so each process "
    "compiles its kernels; upgrade jagslite, or install an earlier Numba"
)
_CODE_GENERATION_SETTINGS = [
    os.environ.get(f"NUMBA_{name}")
    for name in ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DISABLE_INTEL_SVML")
]
_VERSIONS = sys.version, numba.__version__, np.__version__
_SCALAR_TYPES = types.Integer, types.Float, types.Boolean, types.CPointer
_are_private_apis_working: bool | None = None  # None until the self-test has started
_retained_functions: list[object] = []  # owners of the machine code at returned addresses

try:
    from numba.core import cgutils, imputils, serialize
    from numba.core.caching import NullCache
    from numba.core.ccallback import CFunc
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Compiler, CompileResult
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.compiler_machinery import PassManager
    from numba.core.lowering import Lower
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys
    from numba.core.typed_passes import NativeLowering
    from numba.core.typing import templates
    from numba.core.utils import OPERATORS_TO_BUILTINS

    _HAS_PRIVATE_APIS = True
except ImportError:
    _HAS_PRIVATE_APIS = False
    NullCache = JITCodeLibrary = Compiler = PassManager = Lower = NativeLowering = object


def can_use_private_apis() -> bool:
    """Return whether the private APIs work. The first call runs the self-test."""
    global _are_private_apis_working
    if _are_private_apis_working is None:
        _are_private_apis_working = _HAS_PRIVATE_APIS  # the self-test calls this function too
        try:
            _are_private_apis_working = _HAS_PRIVATE_APIS and _run_self_test()
        except Exception:
            _are_private_apis_working = False
        except BaseException:  # interrupted, so the next call must test again
            _are_private_apis_working = None
            raise
        if not _are_private_apis_working:
            print(FALLBACK_NOTICE, file=sys.stderr, flush=True)
    return _are_private_apis_working


def _run_self_test() -> bool:
    """Compile or load a function that needs the cache, a helper, built-ins and an array view."""
    load_vectors = _build_vector_intrinsic(1)

    def get_last_element(vector: Any) -> Any:
        return vector[-1]

    def self_test(registers: Any, spans: Any) -> int:
        smallest = registers[3]
        for _ in range(2):
            smallest = min(smallest - 1.0, get_last_element(load_vectors(registers, spans)[0]))
        return int(smallest)

    register_helper(get_last_element, {})
    address = compile_cfunc(self_test, (FLOATS, INTS))
    registers, spans = np.array([2.0, 3.0, 5.0, 7.0]), np.array([1, 2], np.int64)
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(address)
    return bool(call(registers.ctypes.data, spans.ctypes.data) == 4)


def compile_cfunc(function: Callable[..., int], argument_types: Sequence[Any]) -> int:
    """Compile or load `function` as a C function that returns an int64; return its address."""
    options = {"error_model": "numpy"}
    function.__qualname__ = _build_symbol_name(function)
    if can_use_private_apis():
        compiled: Any = CFunc(
            function, (tuple(argument_types), types.int64), {}, options, _Compiler
        )
        compiled._cache = _FunctionCache(function)
        compiled.compile()
    else:
        compiled = numba.cfunc(types.int64(*argument_types), **options)(function)
    _retained_functions.append(compiled)
    return int(compiled.address)


def create_dispatcher(function: Any, options: dict[str, Any]) -> Any:
    """Return `numba.njit(**options)(function)`, with jagslite's compiler and on-disk cache."""
    if not _HAS_PRIVATE_APIS:
        return numba.njit(**options)(function)
    dispatcher = numba.njit(pipeline_class=_Compiler, **options)(function)
    dispatcher._cache = _FunctionCache(function)
    return dispatcher


def register_helper(function: Any, options: dict[str, Any]) -> None:
    """Let jitted code call `function`, which is compiled with `options`."""

    def get_implementation(*_: Any, **__: Any) -> Any:
        attributes = function.__name__, function.__defaults__, function.__closure__
        copy = FunctionType(function.__code__, function.__globals__, *attributes)
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__qualname__ = _build_symbol_name(function)
        return copy

    if _HAS_PRIVATE_APIS:
        options = {**options, "pipeline_class": _HelperCompiler}
    overload(function, jit_options=options, strict=False)(get_implementation)


@functools.cache
def build_vector_loader(count: int) -> Callable[..., Any]:
    """Return a jittable `f(registers, spans)` that returns a tuple of `count` array views.

    `spans` points to the (first register, length) pair of each view.
    """
    return _build_vector_intrinsic(count) if can_use_private_apis() else _build_carray_loader(count)


def _build_vector_intrinsic(count: int) -> Callable[..., Any]:
    vector_type = types.float64[::1]
    result_type = types.UniTuple(vector_type, count)

    def load_vectors(typing_context: Any, registers: Any, spans: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            views = []
            for k in range(count):
                start = builder.load(builder.gep(arguments[1], [INT64(2 * k)]))
                length = builder.load(builder.gep(arguments[1], [INT64(2 * k + 1)]))
                view = context.make_array(vector_type)(context, builder)
                data = builder.gep(arguments[0], [start])
                context.populate_array(
                    view, data=data, shape=[length], strides=[INT64(8)], itemsize=8, meminfo=None
                )
                views.append(view._getvalue())
            return build_tuple(context, builder, result_type, views)

        return result_type(registers, spans), generate

    return intrinsic(load_vectors)


def _build_carray_loader(count: int) -> Any:
    if count == 0:
        return register_jitable(lambda registers, spans: ())
    load_remaining = build_vector_loader(count - 1)

    def load_vectors(registers: Any, spans: Any) -> Any:
        first = numba.carray(offset_pointer(registers, spans[0]), spans[1])
        return (first,) + load_remaining(registers, offset_pointer(spans, 2))  # noqa: RUF005

    return register_jitable(load_vectors)


def _build_cache_key(function: Callable[..., Any], *details: object) -> str | None:
    """Return a name that changes whenever the machine code would, or None if there is none."""
    digest = compute_digest(function)
    if digest is None or (digest.has_user_code and _may_have_third_party_overloads()):
        return None
    key = hash_description((digest.text, _VERSIONS, _CODE_GENERATION_SETTINGS, details))
    return f"{''.join(filter(str.isalnum, function.__name__))}_{key}"


def _build_symbol_name(function: Callable[..., Any]) -> str:
    """Return a name that no function with different machine code has, in any process.

    A cached function contains its helpers, and the JIT keeps one definition of each symbol.
    """
    return _build_cache_key(function) or f"uncached_{uuid.uuid4().hex}"


def _may_have_third_party_overloads() -> bool:
    """Return whether other code has extended Numba, and so can change what `np.f` or `x.f` does."""
    try:
        with global_compiler_lock:
            cpu_target.target_context.refresh()  # imports the installed extensions
        typing, lowering = templates.builtin_registry, imputils.builtin_registry
        implementations = [getattr(t, "_overload_func", None) for t in typing.functions]
        implementations += [entry[0] for entry in lowering.functions + lowering.getattrs]
        # Numba generates some of its own implementations with `exec`, which sets no module.
        module_names = {getattr(f, "__module__", None) or "numba" for f in implementations}
    except Exception:
        return True
    return any(get_package_name(name) not in ("numba", "jagslite") for name in module_names)


class _FunctionCache(NullCache):  # type: ignore[misc]
    """Replaces Numba's cache for one function. Any failure to load or save is a cache miss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._entry_name: str | None = None  # of the last `load_overload`

    def load_overload(self, *arguments: Any, **_: Any) -> Any:
        self._entry_name = None
        if not can_use_private_apis():
            return None
        with contextlib.suppress(Exception):
            signature, context = arguments[:2]
            rtsys.initialize(context)
            argument_types = [describe_type(t) for t in getattr(signature, "args", signature)]
            processor = context.codegen().magic_tuple()
            self._entry_name = _build_cache_key(self._function, argument_types, processor)
            if self._entry_name and (content := cache.read_entry(self._entry_name)):
                return CompileResult._rebuild(context, *pickle.loads(content))
        if self._entry_name:
            cache.report_miss(self._entry_name)
        return None

    def save_overload(self, *arguments: Any, **_: Any) -> None:
        with contextlib.suppress(Exception):
            result = arguments[1]
            # Dynamic globals are addresses that are valid only in this process.
            if self._entry_name and not result.library.has_dynamic_globals:
                state = result._replace(type_annotation=None)._reduce()
                cache.write_entry(self._entry_name, serialize.dumps(state))


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """Builds a function pass manager only for definitions, not for declarations too."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _UnoptimizedLibrary(_Library):
    """A library that stays as LLVM IR."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _MemoizedFunction(types.Function):  # type: ignore[misc]
    """The type of an operator or built-in, which resolves each signature of scalars only once.

    Numba tries all templates, including those of ufuncs, for every use in every round of inference.
    """

    def __init__(self, function_templates: Any) -> None:
        super().__init__(function_templates)
        self.name = f"Function({self.typing_key})"  # as in Numba's error messages
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        arguments = tuple(arguments)
        if keywords or not all(isinstance(argument, _SCALAR_TYPES) for argument in arguments):
            return super().get_call_type(context, arguments, keywords)
        if arguments not in self._signatures:
            replacement = find_intrinsic(self.typing_key, arguments)
            callee: Any = context.resolve_value_type(replacement) if replacement else super()
            signature = self._signatures[arguments] = callee.get_call_type(context, arguments, {})
            self._impl_keys[signature.args] = callee.get_impl_key(signature)
        return self._signatures[arguments]


register_model(_MemoizedFunction)(models.OpaqueModel)
_get_memoized_function = functools.cache(_MemoizedFunction)


class _TypingContext:
    """Delegates to Numba's typing context, but gives operators a `_MemoizedFunction` type."""

    def __init__(self) -> None:
        self._function_types = {
            id(function): _get_memoized_function(function_type.templates)
            for function in (*OPERATORS_TO_BUILTINS, *SCALAR_BUILTINS)
            if (function_type := self._lookup_global(function))
        }

    def __eq__(self, other: object) -> bool:  # Numba's caches of overloads are keyed by context
        return other is cpu_target.typing_context or isinstance(other, _TypingContext)

    def __hash__(self) -> int:
        return hash(cpu_target.typing_context)

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_value_type(self, value: object) -> Any:
        memoized_type = self._function_types.get(id(value))
        return memoized_type or cpu_target.typing_context.resolve_value_type(value)

    def resolve_function_type(self, function_type: Any, arguments: Any, keywords: Any) -> Any:
        context = cpu_target.typing_context
        if isinstance(function_type, _MemoizedFunction):
            return function_type.get_call_type(context, arguments, keywords)
        return context.resolve_function_type(function_type, arguments, keywords)


def _has_reference_count(context: Any, value_type: Any) -> bool:
    return bool(context.data_model_manager[value_type].contains_nrt_meminfo())


class _Lower(Lower):  # type: ignore[misc]
    """Emits no debug information, and releases only variables that have a reference count."""

    def alloca_lltype(self, name: str, llvm_type: Any, **_: Any) -> Any:
        return cgutils.alloca_once(self.builder, llvm_type, name=name)

    def storevar(self, value: Any, name: str, **keywords: Any) -> None:
        is_in_memory = name not in self._singly_assigned_vars
        if is_in_memory and not _has_reference_count(self.context, self.typeof(name)):
            self.builder.store(value, self.getvar(name))
        else:
            super().storevar(value, name, **keywords)

    def delvar(self, name: str) -> None:
        if _has_reference_count(self.context, self.typeof(name)):
            super().delvar(name)


class _Lowering(NativeLowering):  # type: ignore[misc]
    lowering_class = _Lower


def _can_skip_pass(name: str, state: Any) -> bool:
    """Return whether the function has nothing for a pass to do. Each repeats liveness analysis."""
    if name == "inline_closure_likes":  # inlines nested functions and comprehensions
        blocks = state.func_ir.blocks.values()
        operations = {expression.op for block in blocks for expression in block.find_exprs()}
        return operations.isdisjoint(["make_function", "build_list"])
    if name == "nopython_rewrites":  # fuses array expressions
        result_types = {call.return_type for call in state.calltypes.values() if call}
        return not any(isinstance(result_type, types.Array) for result_type in result_types)
    if name == "ir_legalization":  # inserts the statements that release variables
        value_types = set(state.typemap.values())
        return not any(_has_reference_count(state.targetctx, t) for t in value_types)
    return False


class _PassManager(PassManager):  # type: ignore[misc]
    """Runs only the necessary passes, without their timers, events and consistency checks."""

    def _runPass(self, index: int, compiler_pass: Any, state: Any) -> None:
        if not _can_skip_pass(compiler_pass.name(), state):
            compiler_pass = _Lowering() if type(compiler_pass) is NativeLowering else compiler_pass
            compiler_pass.analysis = self._analysis
            compiler_pass.run_pass(state)


class _Compiler(Compiler):  # type: ignore[misc]
    """Numba's compiler, without the work that cannot change the machine code."""

    def define_pipelines(self) -> Any:
        pass_managers = super().define_pipelines()
        if can_use_private_apis():
            self.state.typingctx = self.state.targetctx.typing_context = _TypingContext()
            pass_managers[0].__class__ = _PassManager
        return pass_managers

    def compile_extra(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        state: Any = self.state
        if can_use_private_apis() and state.library is None:
            state.library = _Library(state.targetctx.codegen(), function.__qualname__)
            state.library.enable_object_caching()
        # Each collection would traverse the IR of this function and of its unfinished callers.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function, *arguments, **keywords)
        finally:
            if was_collecting:
                gc.enable()


class _HelperCompiler(_Compiler):
    """Compiles a helper to LLVM IR, and leaves optimisation and machine code to its callers.

    By default Numba does both for the helper itself, and again within every caller.
    """

    def compile_extra(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        if not can_use_private_apis():
            return super().compile_extra(function, *arguments, **keywords)
        state: Any = self.state
        state.flags.no_compile = True
        state.library = _UnoptimizedLibrary(state.targetctx.codegen(), function.__qualname__)
        result = super().compile_extra(function, *arguments, **keywords)
        entry_point = object().__sizeof__  # a unique key that must be a built-in; never called
        state.targetctx.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point, type_annotation=None)  # frees the IR
