"""Plain data as bytes that are safe to load, and checksums of other objects."""

import hashlib
import io
import pickle
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

# The only classes and functions that a pickle of plain data may name, by package.
DATA_NAMES = {
    "builtins": {"bool", "bytearray", "complex", "dict", "float", "frozenset", "int", "list", "range", "set", "slice", "str"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "numpy": {"_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar", "MT19937", "PCG64", "Philox", "SFC64"}
    | {"SeedSequence", "__bit_generator_ctor", "__generator_ctor", "__pyx_unpickle_SeedSequence", "__randomstate_ctor"},
    "random": {"Random"},
}
MUTABLE_TYPES = (list, dict, set, deque, np.ndarray, torch.Tensor, np.random.Generator, np.random.RandomState, random.Random)


def get_package(value: Any) -> str:
    """Return the top-level package of a class or a function."""
    return str(getattr(value, "__module__", "")).partition(".")[0]


class DataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_allowed = get_package(type(value)) in DATA_NAMES
        if callable(value):
            is_allowed = value.__name__ in DATA_NAMES.get(get_package(value), ())
        if not is_allowed:
            raise pickle.PicklingError
        return NotImplemented


class DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in DATA_NAMES.get(module.partition(".")[0], ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


class ChecksumPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's own pickle holds its address."""
        return (tuple, (value.numpy(force=True),)) if isinstance(value, torch.Tensor) else NotImplemented


def dump_value(make_pickler: Callable[..., pickle.Pickler], value: Any) -> bytes | None:
    pickler = make_pickler(file := io.BytesIO(), protocol=5)
    pickler.fast = True  # with no memo, equal values give equal bytes
    with suppress(Exception):  # any class may refuse, with any exception
        pickler.dump(value)
        return file.getvalue()
    return None


def encode_data(value: Any) -> bytes | None:
    """Return None unless `value` consists of numbers, strings, arrays, random generators and built-in containers."""
    return dump_value(DataPickler, value)


def decode_data(data: bytes) -> Any:
    return DataUnpickler(io.BytesIO(data)).load()


def compute_checksum(value: Any) -> bytes | None:
    """Return None if `value` cannot be pickled."""
    data = dump_value(ChecksumPickler, value)
    return data and hashlib.sha256(data).digest()


def copy_in_place(target: Any, source: Any) -> None:
    """Give `target`, one of `MUTABLE_TYPES`, the contents of `source`, so that every reference to it sees them."""
    if isinstance(target, (np.ndarray, torch.Tensor)):
        with torch.no_grad():
            target[...] = source
    elif isinstance(target, (dict, set)):
        target.clear()
        target.update(source)
    elif isinstance(target, (list, deque)):
        target.clear()
        target.extend(source)
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = source.bit_generator.state
    else:
        target.__setstate__(source.__getstate__())
