"""A compiled model that a `Model` and its fits share, possibly between threads."""

import re
import threading

from jagslite.ir.expr import Primitive
from jagslite.library import registry
from jagslite.library.derived import derive_functions
from jagslite.library.specs import DistributionSpec, FunctionSpec
from jagslite.runtime.compiled_model import CompiledModel, ModelSpec

UserSpec = FunctionSpec | DistributionSpec
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9._]*")


class SharedModel:
    """Compiles `spec` on first use. `user_specs` are the user's definitions at that time.

    Monitoring and evaluating add nodes to the model's expression graph, so every user of
    `compiled` must hold `lock`.
    """

    def __init__(self, spec: ModelSpec, compiled: CompiledModel | None = None) -> None:
        self.spec, self._compiled = spec, compiled
        self.user_specs = find_user_specs(spec.text) if compiled else []
        self.lock = threading.RLock()

    @property
    def compiled(self) -> CompiledModel:
        with self.lock:
            if self._compiled is None:
                self._compiled = self.spec.build()
                self.user_specs = find_user_specs(self.spec.text)
            return self._compiled


def find_user_specs(text: str) -> list[UserSpec]:
    """Return the user's functions and distributions that the model `text` may refer to."""
    function_names = registry.USER_FUNCTION_NAMES
    distribution_names = registry.USER_DISTRIBUTION_NAMES
    if not function_names and not distribution_names:
        return []
    identifiers = set(_IDENTIFIER.findall(text))
    # `pdf.foo` and its like refer to `dfoo`.
    identifiers |= {f"d{name.partition('.')[2]}" for name in identifiers - function_names}
    specs: list[UserSpec] = []
    for distribution in filter(None, map(registry.find_distribution, sorted(distribution_names))):
        if identifiers & {distribution.name, *(f.name for f in derive_functions(distribution))}:
            specs.append(distribution)
    for function in filter(None, map(registry.find_function, sorted(function_names & identifiers))):
        if isinstance(function.build, Primitive):  # any other is derived from a distribution
            specs.append(function)
    return specs
