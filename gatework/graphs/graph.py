"""The `compiled` decorator."""

import collections
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack, overload

import jax

from gatework.atomic import Location
from gatework.graphs import files, symbolic
from gatework.ops.backends import portable
from gatework.ops.checks import is_traced

type Shapes = str | Sequence[str | None] | None


class _Call(NamedTuple):
    """A call without its arrays."""

    structure: Any
    statics: tuple[Any, ...]  # (type, value) for each static leaf, None for each array

    def arguments(self, arrays: Sequence[Any]) -> collections.OrderedDict[str, Any]:
        remaining = iter(arrays)
        leaves = [next(remaining) if static is None else static[1] for static in self.statics]
        return self.structure.unflatten(leaves)


class Graph[**P, R]:
    """A function under `compiled`.

    Attributes:
        trace_count: how often the Python body has run for direct calls.
    """

    def __init__(
        self, body: Callable[P, R], shapeless: bool, shapes: Shapes, **static: Any
    ) -> None:
        functools.update_wrapper(self, body)
        self.trace_count = 0
        self._body, self._shapeless, self._shapes = body, shapeless, shapes
        self._name = getattr(body, "__name__", repr(body))
        self._signature = inspect.signature(body)
        self._traces: dict[Any, jax.export.Exported] = {}
        self._static = static
        self._jitted = self._jit(self._run_shapeless if shapeless else self._run)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_traced((args, kwargs)):
            return self._body(*args, **kwargs)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._run(*args, **kwargs)
        return self._jitted(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{'shapeless ' * self._shapeless}graph {self._name}>"

    def export(self, path: Location, *example_args: Any, **example_kwargs: Any) -> None:
        """Writes one file for CPU, CUDA and TPU; if the graph is shapeless, for all sizes.

        Static arguments are built in. The file takes the arrays, in the order of the signature.
        It gives a named tuple as a plain one, so that reading it needs no class but JAX's.
        """
        calls = []

        def record(*args: Any, **kwargs: Any) -> None:
            call, arrays = self._split(args, kwargs)
            calls.append((call, [jax.typeof(array) for array in arrays]))

        self._jit(record).trace(*example_args, **example_kwargs)
        call, types = calls[0]
        shapes = [array.shape for array in types]
        if self._shapeless:
            shapes = self._pattern(types, all_sizes=True).symbolic_shapes()
        files.write(
            path,
            lambda: self._trace(call, types, shapes, files.EXPORT_PLATFORMS, _without_names),
            vjp_order=1,
        )

    def _jit(self, function: Callable[..., Any]) -> Any:
        # jit reads the body's signature to match static positions with static names.
        wrapper = functools.wraps(self._body)(lambda *args, **kwargs: function(*args, **kwargs))
        return jax.jit(wrapper, **self._static)

    def _run(self, *args: Any, **kwargs: Any) -> R:
        self.trace_count += 1
        return self._body(*args, **kwargs)

    def _run_shapeless(self, *args: Any, **kwargs: Any) -> R:
        """Runs once for each concrete shape, and calls the symbolic trace that covers it."""
        call, arrays = self._split(args, kwargs)
        types = [jax.typeof(array) for array in arrays]
        pattern = self._pattern(types, all_sizes=False)
        config = jax.config.values
        settings = config["jax_enable_x64"], config["jax_default_matmul_precision"]
        key = call, pattern, tuple((array.dtype, array.weak_type) for array in types), settings
        if key not in self._traces:
            self.trace_count += 1
            platforms = tuple(sorted({"cpu", jax.export.default_export_platform()}))
            self._traces[key] = self._trace(call, types, pattern.symbolic_shapes(), platforms)
        return self._traces[key].call(*arrays)

    def _split(self, args: Any, kwargs: Any) -> tuple[_Call, list[Any]]:
        # An OrderedDict flattens in the signature's order, however the arguments were passed.
        arguments = collections.OrderedDict(self._signature.bind(*args, **kwargs).arguments)
        leaves, structure = jax.tree.flatten(arguments)
        statics = tuple(None if is_traced(leaf) else (type(leaf), leaf) for leaf in leaves)
        return _Call(structure, statics), [leaf for leaf in leaves if is_traced(leaf)]

    def _stated(self, shapes: list[symbolic.Shape]) -> Sequence[str | None]:
        if self._shapes is None or isinstance(self._shapes, str):
            return [self._shapes if shape else None for shape in shapes]
        return self._shapes

    def _pattern(self, types: list[Any], all_sizes: bool) -> symbolic.Pattern:
        shapes = [array.shape for array in types]
        try:
            return symbolic.pattern(shapes, self._stated(shapes), all_sizes)
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None

    def _trace(
        self,
        call: _Call,
        types: list[Any],
        shapes: list[Any],
        platforms: Sequence[str],
        finish: Callable[[R], Any] = lambda result: result,
    ) -> jax.export.Exported:
        def body(*arrays: Any) -> Any:
            bound = inspect.BoundArguments(self._signature, call.arguments(arrays))
            return finish(self._body(*bound.args, **bound.kwargs))

        def specs(shapes: list[Any]) -> list[jax.ShapeDtypeStruct]:
            return [
                jax.ShapeDtypeStruct(shape, array.dtype, weak_type=array.weak_type)
                for array, shape in zip(types, shapes, strict=True)
            ]

        body.__name__ = self._name
        try:
            with portable(True):
                return jax.export.export(jax.jit(body), platforms=platforms)(*specs(shapes))
        except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
            if not self._shapeless:
                raise
            failure = error
        # A body that is wrong at these very sizes raises its own error here.
        jax.eval_shape(body, *specs([array.shape for array in types]))
        raise ValueError(
            f"{self._name} is shapeless, but its body needs a concrete size, or a relation "
            f"between sizes, that the symbolic shapes {shapes} do not give. State it with "
            f"shapes=, or use @compiled without shapeless=True. The trace said: {failure}"
        ) from failure


def _without_names(tree: Any) -> Any:
    def is_named(node: Any) -> bool:
        return isinstance(node, tuple) and type(node) is not tuple

    def plain(node: Any) -> Any:
        return _without_names(tuple(node)) if is_named(node) else node

    return jax.tree.map(plain, tree, is_leaf=is_named)


class _Options(TypedDict, total=False):
    shapeless: bool
    shapes: Shapes
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Sequence[str] | None


class _Decorator(Protocol):
    def __call__[**P, R](self, body: Callable[P, R], /) -> Graph[P, R]: ...


@overload
def compiled[**P, R](body: Callable[P, R], /, **options: Unpack[_Options]) -> Graph[P, R]: ...
@overload
def compiled(**options: Unpack[_Options]) -> _Decorator: ...
def compiled(
    body: Any = None,
    /,
    *,
    shapeless: bool = False,
    shapes: Shapes = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
) -> Any:
    """Compiles a function of arrays. Under a caller's transform its body is inlined.

    Args:
        shapeless: trace once for each dtype, rank and pattern of size-1 axes, with symbolic
            sizes. XLA still builds an executable for each shape.
        shapes: relations among those sizes, such as "..., 2*n": one string for every array, or
            one entry (or None) for each array in order.
        static_argnums, static_argnames: as in `jax.jit`.
    """
    if shapes is not None and not shapeless:
        raise ValueError("compiled: shapes= describes symbolic sizes; add shapeless=True.")
    static: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    decorate: Any = functools.partial(Graph, shapeless=shapeless, shapes=shapes, **static)
    return decorate if body is None else decorate(body)
