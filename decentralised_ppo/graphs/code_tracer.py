"""Finding the Python code that a call executes, and so every name that it can look up."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from types import CodeType, FrameType
from typing import Any

# Code in these modules depends only on its arguments, and on the global state of torch that `StateGuard` watches.
PURE_MODULES = ("torch", "decentralised_ppo", "abc", "collections", "contextlib", "enum", "typing")
IMPURE_TORCH_MODULES = tuple(  # these read or write files, generators, clocks or other processes
    f"torch.{name}" for name in ("serialization", "utils.tensorboard", "hub", "random", "cuda", "profiler", "distributed")
)
GENERATED_CODE_MODULES = ("torch._inductor", "torch._functorch._aot_autograd")  # these never call back into a script
LIBRARY_PACKAGES = {"torch", "numpy", "typing_extensions", *sys.stdlib_module_names}
GLOBAL_OPCODES = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}


class FrameKind(Enum):
    SCRIPT = auto()  # a script's code, or any other code that is not known to be pure
    LIBRARY = auto()  # pure code, and the library code that it calls
    GENERATED = auto()  # compiled code, and all that it calls


def get_package_name(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@cache
def is_in_module(module_name: str | None, *parents: str) -> bool:
    return any(f"{module_name}.".startswith(f"{parent}.") for parent in parents)


def is_pure_module(module_name: str | None) -> bool:
    return is_in_module(module_name, *PURE_MODULES) and not is_in_module(module_name, *IMPURE_TORCH_MODULES)


@contextmanager
def use_profile_function(function: Any) -> Iterator[None]:
    previous_function = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(previous_function)


class CodeTracer:
    """Collects the names in the code that this thread executes under `use_profile_function(tracer.handle_event)`."""

    def __init__(self) -> None:
        self.script_names: set[str] = set()  # the globals and attributes that script code names
        self.global_names: set[str] = set()  # those of them that are globals or builtins, as `self.input` is not
        self.package_names: set[str] = set()  # the same for this package's code, which is given the script's objects
        self.script_globals: dict[int, dict[str, Any]] = {}  # by id
        self.has_import = False
        self.frame_kinds: dict[FrameType | None, FrameKind] = {}
        self.cached_kinds: dict[tuple[CodeType, FrameKind], FrameKind] = {}

    def handle_event(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            key = frame.f_code, self.frame_kinds.get(frame.f_back, FrameKind.LIBRARY)
            if key not in self.cached_kinds:
                self.cached_kinds[key] = self.add_code(frame, key[1])
            self.frame_kinds[frame] = kind = self.cached_kinds[key]
            if kind is FrameKind.SCRIPT:  # equal code objects can belong to different modules
                self.script_globals[id(frame.f_globals)] = frame.f_globals
        elif event == "return":
            self.frame_kinds.pop(frame, None)

    def add_code(self, frame: FrameType, caller_kind: FrameKind) -> FrameKind:
        code, module_name = frame.f_code, frame.f_globals.get("__name__")
        if caller_kind is FrameKind.GENERATED or is_in_module(module_name, *GENERATED_CODE_MODULES):
            return FrameKind.GENERATED
        if get_package_name(module_name) == "decentralised_ppo" and not is_in_module(module_name, __package__):
            self.package_names.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        if is_pure_module(module_name) or str(module_name).startswith("namedtuple_"):  # the latter is a NamedTuple's __new__
            return FrameKind.LIBRARY
        if caller_kind is FrameKind.LIBRARY and get_package_name(module_name) in LIBRARY_PACKAGES:
            return FrameKind.LIBRARY
        self.script_names.update(code.co_names, [code.co_name])  # the latter for methods such as forward and __getitem__
        instructions = list(dis.get_instructions(code))
        self.global_names.update(instruction.argval for instruction in instructions if instruction.opname in GLOBAL_OPCODES)
        self.has_import |= any(instruction.opname == "IMPORT_NAME" for instruction in instructions)
        return FrameKind.SCRIPT

    def merge(self, other: CodeTracer) -> None:
        self.script_names |= other.script_names
        self.global_names |= other.global_names
        self.package_names |= other.package_names
        self.script_globals |= other.script_globals
        self.has_import |= other.has_import
