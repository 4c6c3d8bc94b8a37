"""The local variables of a running function that keep their values from one iteration of its loop to the next."""

import dis
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

NO_FALL_THROUGH = {"RETURN_VALUE", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


def _list_accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Return an instruction's accesses to local variables in order, as ("LOAD", "STORE" or "DELETE", name)."""
    if "_FAST" not in instruction.opname and "_DEREF" not in instruction.opname:
        return []
    operations = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    return list(zip(operations, instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]))


def _find_accesses(code: CodeType, offset: int, name: str) -> Iterator[str]:
    """Yield each operation on the variable `name` that can follow `offset`, up to the first assignment on each path."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    pending, visited = [max(index for start, index in indices.items() if start <= offset)], set()
    while pending:
        if (index := pending.pop()) in visited:
            continue
        visited.add(index)
        instruction = instructions[index]
        pending += [indices[each.target] for each in bytecode.exception_entries if each.start <= instruction.offset < each.end]
        operations = [operation for operation, variable in _list_accesses(instruction) if variable == name]
        yield from operations[: 1 if operations[:1] == ["STORE"] else None]
        if "STORE" in operations:
            continue
        if instruction.jump_target is not None:
            pending.append(indices[instruction.jump_target])
        if instruction.opname not in NO_FALL_THROUGH:
            pending.append(index + 1)


@cache
def _is_live(code: CodeType, offset: int, name: str) -> bool:
    """Return whether the variable's current value can be read after `offset`. A closure or `locals()` can always read it."""
    global_names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    if name in code.co_cellvars or global_names & {"locals", "eval", "exec"}:
        return True
    return not {"LOAD", "DELETE"}.isdisjoint(_find_accesses(code, offset, name))


def get_live_variables(frame: FrameType) -> dict[str, Any]:
    return {name: value for name, value in frame.f_locals.items() if _is_live(frame.f_code, frame.f_lasti, name)}


def is_reassigned(frame: FrameType, name: str) -> bool:
    """Return whether the frame's remaining code can assign to the variable `name`."""
    return "STORE" in _find_accesses(frame.f_code, frame.f_lasti, name)
