"""Parsing flags, for every command. Nothing here imports torch."""

import ast
import io
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from typing import Annotated, Any

import tyro

from decentralised_ppo.errors import Stop


def read_flags[Flags](
    args_type: type[Flags], argv: Sequence[str] | None, about: str | None = None, default: Flags | None = None
) -> Flags:
    """Parse `argv` into the dataclass `args_type`. Convert tyro's multi-line error output to a one-line `Stop`."""
    try:
        with redirect_stderr(io.StringIO()) as stderr:
            options: dict[str, Any] = {} if default is None else {"default": default}
            return tyro.cli(args_type, args=None if argv is None else list(argv), description=about, **options)
    except SystemExit as exit:
        if not exit.code:
            raise
    text = re.sub(r"\x1b\[[\d;]*m|[─-╿]|-{4,}", " ", stderr.getvalue()).strip().partition("\n")[2]
    raise Stop(" ".join(re.split("Argument helptext|For full helptext", text)[0].split()))


def make_flag_spec(metavar: str, parse: Callable[[list[str]], Any], nargs: Any = 1) -> Any:
    """Return a tyro annotation for a flag whose value `parse` builds from `nargs` arguments."""
    return tyro.constructors.PrimitiveConstructorSpec(nargs, metavar, parse, lambda _: True, lambda value: [str(value)])


def make_number_spec(expected: str, is_valid: Callable[[float], bool], value_type: type = float, many: bool = False) -> Any:
    """Return a tyro annotation for a numeric flag that accepts 25e6 and 25_000_000, and rejects NaN."""

    def parse_number(text: str) -> float:
        with suppress(ValueError):
            if is_valid(value := float(text)) and (value_type is float or value.is_integer()):
                return value_type(value)
        raise ValueError(f"expected {expected}, not {text!r}")

    if many:
        return make_flag_spec("FLOAT ...", lambda arguments: tuple(map(parse_number, arguments or [""])), "*")
    return make_flag_spec(value_type.__name__.upper(), lambda arguments: parse_number(*arguments))


def make_integer_spec(low: int, high: int) -> Any:
    return make_number_spec(f"a whole number from {low} to {high:,}", lambda x: low <= x <= high, int)


def parse_kwargs(arguments: list[str]) -> dict[str, Any]:
    """Parse one JSON object, or NAME=VALUE pairs in which a value is JSON, a Python literal or else text."""

    def parse_value(text: str) -> Any:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(text)
        return text

    pairs = [re.fullmatch(r"(\w+)=(.*)", argument) for argument in arguments]
    kwargs = {pair[1]: parse_value(pair[2]) for pair in pairs if pair} if all(pairs) else parse_value(" ".join(arguments))
    if isinstance(kwargs, dict):
        with suppress(TypeError, ValueError):
            return json.loads(json.dumps(kwargs, allow_nan=False))  # as a resume will read them back
    raise ValueError(f"expected NAME=VALUE pairs or one JSON object, not {' '.join(arguments)!r}")


Count = Annotated[int, make_integer_spec(1, 2**40)]
Size = Annotated[int, make_integer_spec(1, 4096)]
SizeOrZero = Annotated[int, make_integer_spec(0, 4096)]
Frames = Annotated[int, make_integer_spec(1, 64)]
Finite = Annotated[float, make_number_spec("a finite number", math.isfinite)]
Positive = Annotated[float, make_number_spec("a finite number above 0", lambda x: 0 < x < math.inf)]
Weight = Annotated[float, make_number_spec("a finite number, 0 or above", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, make_number_spec("a number from 0 to 1", lambda x: 0 <= x <= 1)]
Natural = Annotated[int, make_integer_spec(0, 2**40)]
Keywords = Annotated[dict[str, Any], make_flag_spec("NAME=VALUE ...", parse_kwargs, "*")]
