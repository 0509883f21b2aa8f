"""A key for a user's function, which changes whenever what the function computes may have."""

import dataclasses
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_PLAIN = type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype
_CONSTANT_PACKAGES = {"builtins", "gatework", "jax", "jaxlib", "math", "ml_dtypes", "numpy"}


class _Opaque(Exception):
    """A value that could change unseen."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Keyed:
    """A static value for `jax.jit`. Alone, jit knows a function by identity, and so goes stale.

    The key covers the code, and every number, array and function that the code reads. If it reads
    anything else, such as a list, an object or NumPy's generator, the key equals no other.
    """

    value: Any = dataclasses.field(compare=False)
    key: object

    @classmethod
    def of(cls, value: Any) -> "Keyed":
        try:
            return cls(value, _key(value, ()))
        except _Opaque:
            return cls(value, object())

    @property
    def reusable(self) -> bool:
        return type(self.key) is not object


@dataclasses.dataclass(frozen=True)
class _Identity:
    value: object = dataclasses.field(compare=False)  # held, so that no other takes its address
    address: int


def _key(value: Any, callers: tuple[Callable[..., Any], ...]) -> object:
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    if isinstance(value, tuple):
        return type(value), *(_key(item, callers) for item in value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, functools.partial):
        return _key((value.func, value.args, *value.keywords.items()), callers)
    if isinstance(value, jax.core.Tracer):
        raise _Opaque
    if isinstance(value, jax.Array) or _is_constant(value) or any(value is f for f in callers):
        return _Identity(value, id(value))
    if isinstance(value, types.FunctionType):
        return value.__code__, _key(tuple(_read_by(value)), (*callers, value))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("gatework.formats"):
        return type(value), _key(tuple(vars(value).values()), callers)
    raise _Opaque


def _is_constant(value: object) -> bool:
    """Whether it is a module, class or function that one of the usual libraries exports."""
    if isinstance(value, types.ModuleType):
        home, exported = value.__name__, True
    else:
        home = getattr(value, "__module__", None) or ""
        owner = inspect.getmodule(value) if home else None
        exported = getattr(owner, getattr(value, "__name__", ""), None) is value
    return exported and home.split(".")[0] in _CONSTANT_PACKAGES and "numpy.random" not in home


def _read_by(function: types.FunctionType) -> Iterator[object]:
    names = sorted(_names(function.__code__))
    try:
        values = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is not assigned yet
        raise _Opaque from None
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    if "random" in names and any(value is np for value in values):
        raise _Opaque
    yield from (*values, function.__defaults__, *(function.__kwdefaults__ or {}).items())


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)
