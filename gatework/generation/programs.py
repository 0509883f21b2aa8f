"""The compiled programs of generation."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from gatework import ops
from gatework.formats import Precision
from gatework.generation import progress
from gatework.generation.bursts import burst_length
from gatework.generation.compiling import in_background
from gatework.generation.sampling import Draws
from gatework.generation.scores import Scores, likeliest, scored
from gatework.generation.steering import History, Penalties, Rules, extended, steered
from gatework.layers import Cache, Decoder, caches
from gatework.layers.caches import Rows
from gatework.layers.calls import COMPILER_OPTIONS, as_configured, in_one_step
from gatework.layers.experts import Experts
from gatework.layers.mesh import Split
from gatework.layers.pages import Table, in_pages, with_table
from gatework.layers.patching import Tap, tap_for
from gatework.layers.sites import changes_states
from gatework.layers.state import refusing_state
from gatework.layers.weights import named_modules
from gatework.ops.backends import Backend, default_device, on_a_gpu
from gatework.pallas_kernels.arrays import in_sorting_order

type Carry = tuple[Cache, Int32[Array, " B"], History, Scores | None]
type Burst = tuple[Int32[Array, "*steps B"], Scores | None]

_LARGE_BATCH = 16  # rows
# Threads take turns, a call at a time. XLA's CUDA graphs have failed when two launched at once,
# and the devices of a mesh must all get their programs in one order.
LAUNCHING = threading.RLock()
DECODE_SETTINGS: dict[str, Any] = {
    "donate_argnums": (1, 2, 6, 7),
    "static_argnums": 4,
    "keep_unused": True,  # the old scores are never read, and are kept only to be written over
    # cuBLAS takes a few rows as they are, and padding them to 8 is a kernel for every product.
    "compiler_options": COMPILER_OPTIONS | {"xla_disable_hlo_passes": "cublas-pad-for-gemms"},
}
# Kernels that do not depend on each other, such as a mixture's two branches, run side by side.
# Fewer buffers can then be shared, which a prefill could not afford. And a graph with branches is
# slower to start, so a step with none that matter does without, and so does one with a draft.
_SIDE_BY_SIDE = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


class RowArrays(NamedTuple):
    """What a step needs of each row, besides its cache. Every array has the rows first."""

    last: Int32[Array, " B"]
    history: History
    draws: Draws | None
    bans_until: tuple[Int32[Array, " B"], ...]
    penalties: Penalties | None

    def in_rules(self, shared: Rules) -> Rules:
        pairs = zip(shared.bans, self.bans_until, strict=True)
        bans = tuple(ban._replace(until=until) for ban, until in pairs)
        return shared._replace(bans=bans, penalties=self.penalties)


class Programs(NamedTuple):
    """Each takes a flat list of the weights and any patch's arrays, so a call walks no module."""

    start: Any
    prefill: Any
    decode: Any
    move: Any
    copy_row: Any


def program_of(structure: Any, step: Callable[..., Any], **settings: Any) -> Any:
    """`step(model, ...)` under jit. `structure` is that of a model, or of it and its patches."""
    takes_tap = "tap" in inspect.signature(step).parameters

    def on_whole(whole: Any, *arguments: Any) -> Any:
        model, patches = whole if isinstance(whole, tuple) else (whole, None)
        return step(model, *arguments, **({"tap": tap_for(patches)} if takes_tap else {}))

    def program(weights: list[Array], *arguments: Any) -> Any:
        progress.compiling.begin()  # this runs only while it is traced
        whole = structure.unflatten(weights)
        model = whole[0] if isinstance(whole, tuple) else whole
        return as_configured(model, on_whole, whole, *arguments)

    program.__name__ = step.__name__
    settings.setdefault("compiler_options", COMPILER_OPTIONS)
    return jax.jit(program, **settings)


@functools.lru_cache(maxsize=16)
def programs_for(structure: Any) -> Programs:
    jit = functools.partial(program_of, structure)
    options = DECODE_SETTINGS["compiler_options"] | (_SIDE_BY_SIDE if _branches(structure) else {})
    return Programs(
        jit(start, static_argnums=(1, 2, 3, 4)),
        jit(prefill, donate_argnums=1, static_argnums=5),
        jit(decode, **DECODE_SETTINGS | {"compiler_options": options}),
        jit(move, donate_argnums=(1, 5)),
        jit(copy_row, static_argnums=3),
    )


def _branches(structure: Any) -> bool:
    """A mixture's step does. With a patch, a mesh or a policy, so may attention's inputs."""
    whole = structure.unflatten([0] * structure.num_leaves)
    if not isinstance(whole, Decoder) or whole.mesh or whole.precision != Precision():
        return True
    return any(isinstance(module, Experts) for _, module in named_modules(whole))


_ROW_SHAPES: MutableMapping[Any, dict[Any, Cache]] = weakref.WeakKeyDictionary()
_COMPILED_AHEAD: MutableMapping[Any, set[Any]] = weakref.WeakKeyDictionary()


class Bound:
    """A model's programs, with its weights passed in."""

    def __init__(self, model: Decoder, programs: Programs, weights: list[Array]) -> None:
        self.model, self.weights = model, weights
        self._start, self._prefill, self._decode = programs[:3]
        self.move, self.copy_row = (functools.partial(program, weights) for program in programs[3:])
        self._lower_decode: Callable[[], Any] | None = None
        self._ahead: Future | None = None
        self._place: Any = Split(model.mesh).sharding("")
        if self._place is None and getattr(weights[0], "committed", False):
            self._place = weights[0].sharding

    def start(
        self, rows: int, capacity: int, pool: int | None = None, batch: bool = False
    ) -> Cache:
        cache = self._start(self.weights, rows, capacity, pool, batch)
        return cache if self.model.mesh or not self._place else jax.device_put(cache, self._place)

    def row_shapes(self, capacity: int) -> Cache:
        dtypes = tuple(getattr(weight, "dtype", None) for weight in self.weights)
        known, key = _ROW_SHAPES.setdefault(self._start, {}), (dtypes, capacity)
        if key not in known:  # finding them takes as long as a short prefill
            known[key] = self._start.eval_shape(self.weights, 1, capacity, None, False)
        return known[key]

    def decode_ahead(self, sizes: tuple[int, int, int | None], *arguments: Any) -> None:
        """Notes a new step, to compile it beside the first prefill. `sizes` are `start`'s."""
        leaves, structure = jax.tree.flatten((self.weights, arguments))
        types = tuple(x if isinstance(x, int) else jax.typeof(x) for x in leaves)
        known, key = _COMPILED_AHEAD.setdefault(self._decode, set()), (sizes, structure, types)
        if key in known or self.model.mesh:
            return
        known.add(key)
        shapes = self._start.eval_shape(self.weights, *sizes, True)
        cache = jax.tree.map(lambda x: x.update(sharding=self._place), shapes)
        self._lower_decode = functools.partial(self._decode.lower, self.weights, cache, *arguments)

    def prefill(self, *arguments: Any) -> Cache:
        lower_decode, self._lower_decode = self._lower_decode, None
        if lower_decode:
            # The prefill is sooner lowered, so it compiles while Python is busy with the step.
            compiled = in_background(lambda: self._prefill.lower(self.weights, *arguments))
            try:
                self._ahead = in_background(lower_decode)
            finally:
                compiled.result()
            # On a GPU, work in a second thread has upset the capture of CUDA graphs.
            if default_device().platform != "cpu":
                self._catch_up()
        return self._prefill(self.weights, *arguments)

    def decode(self, *arguments: Any) -> Any:
        self._catch_up()
        return self._decode(self.weights, *arguments)

    def _catch_up(self) -> None:
        self._lower_decode = None
        if self._ahead:
            self._ahead.result()
            self._ahead = None

    def placed[T](self, arrays: T) -> T:
        """Commit the inputs now, or the second call recompiles."""
        return jax.device_put(arrays, self._place, may_alias=False)


def start(
    model: Decoder,
    rows: int,
    capacity: int,
    pool: int | None = None,
    batch: bool = False,
    *,
    tap: Tap | None = None,
) -> Cache:
    """With `batch`, rows only move in and decode. A patch may give values that no format holds."""
    cache = model.init_cache(rows, capacity, narrow=tap is None)
    plain = isinstance(model, Decoder) and tap is None and model.mesh is None
    if batch and rows >= _LARGE_BATCH and plain and on_a_gpu(model.backend):
        cache = cache if changes_states(model, ()) else caches.for_decoding(cache)
    return cache if pool is None else model.placed(in_pages(cache, pool))


def prefill(
    model: Decoder,
    cache: Cache,
    tokens: Int32[Array, "B T"],
    counts: Int32[Array, " B"],
    stale: Bool[Array, " B"] | None = None,
    packed: int | None = None,
    *,
    tap: Tap | None = None,
) -> Cache:
    cache = cache if stale is None else caches.clear_rows(cache, stale)
    with refusing_state("generate", model):
        return model.advance(tokens, counts, cache, tap, packed)[1]


def move(
    model: Decoder,
    cache: Cache,
    rows: Rows,
    source: Cache,
    sources: Rows,
    arrays: RowArrays | None = None,
    new: RowArrays | None = None,
    table: Table | None = None,
) -> tuple[Cache, RowArrays | None]:
    """Puts rows of `source` in these rows of `cache`, and `new` in those of `arrays`."""
    cache = cache if table is None else with_table(cache, table)
    cache = caches.put_rows(cache, rows, caches.take_rows(source, sources))
    arrays = jax.tree.map(lambda old, x: old.at[rows].set(x, mode="drop"), arrays, new)
    return model.placed(cache), Split(model.mesh).constrain(arrays, "")


def copy_row(
    model: Decoder, source: Cache, row: Rows, capacity: int, *, tap: Tap | None = None
) -> Cache:
    return move(model, start(model, 1, capacity, tap=tap), jnp.zeros_like(row), source, row)[0]


def decode(
    model: Decoder,
    cache: Cache,
    last: Int32[Array, " B"],
    draws: Draws | None,
    top_k: int,
    rules: Rules = Rules(),  # noqa: B008 - a tuple
    history: History = History(),  # noqa: B008
    scores: Scores | None = None,
    *,
    tap: Tap | None = None,
) -> tuple[Carry, Burst | None]:
    """Gives what the next call takes, in the same memory, and a burst if it is of several steps."""
    split = Split(model.mesh, batch=len(last))
    chosen = split.map(functools.partial(choose, model.backend, top_k), ("batch",) * 3, "batch")

    def step(carry: Carry, _: None) -> tuple[Carry, Burst]:
        cache, last, history, scores = carry
        logits, cache = logits_of(model, cache, last[:, None], tap)
        logits = logits[:, 0]
        tokens = chosen(steered(logits, cache.lengths, rules, history), cache.lengths, draws)
        tokens = split.constrain(tokens, "")  # every host reads every row
        if scores is not None:
            score = functools.partial(scored, scores.top_tokens.shape[-1])
            new = split.map(score, ("batch",) * 2, "batch")(logits, tokens)
            scores = split.constrain(jax.tree.map(in_place_of, scores, new), "")
        history = split.constrain(extended(history, cache.lengths, tokens), "")
        return (cache, tokens, history, scores), (tokens, scores)

    return in_a_burst(model, model.placed, step, (cache, last, history, scores))


def in_a_burst(
    model: Decoder, placed: Callable[[Cache], Cache], step: Callable[..., Any], carry: Any
) -> tuple[Any, Any]:
    """`carry` starts with the cache. A single step gives no burst, since the carry holds it."""
    if (steps := burst_length(model, len(carry[0].lengths))) == 1:
        return step(carry, None)[0], None
    split, (carry, burst) = Split(model.mesh), lax.scan(step, carry, length=steps)
    return (placed(carry[0]), *split.constrain(carry[1:], "")), split.constrain(burst, "")


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def overwritten(spare: Burst, step: Burst) -> Burst:
    """One step's results as a burst of one, in the memory of `spare`."""
    return jax.tree.map(lambda old, new: new + jnp.zeros_like(old), spare, step)


def in_place_of(old: Array, new: Array) -> Array:
    """jit drops an argument that is never read, and would then allocate a buffer for `new`."""
    return lax.dynamic_update_slice(old, new, (0,) * old.ndim)


def logits_of(
    model: Decoder, cache: Cache, tokens: Int32[Array, "B T"], tap: Tap | None
) -> tuple[Float[Array, "B T vocabulary"], Cache]:
    def step(model: Decoder) -> tuple[Array, Cache]:
        with refusing_state("generate", model):
            x, after = model.advance(tokens, None, cache, tap)
            return model.logits(x, tap), after

    # A copy of this trace's own. In a burst, Flax would refuse a change first, and less clearly.
    return in_one_step(jax.tree.map(lambda weight: weight, model), tokens, step)


def choose(
    backend: Backend, top_k: int, logits: Array, lengths: Array, draws: Draws | None
) -> Int32[Array, " B"]:
    if draws is None:
        return ops.sample(logits, temperature=0, backend=backend)
    keys = jax.random.wrap_key_data(jnp.asarray(draws.keys), impl="threefry2x32")
    sample = functools.partial(
        ops.sample,
        key=jax.vmap(jax.random.fold_in)(keys, lengths),
        temperature=draws.temperature,
        top_p=draws.top_p,
        min_p=draws.min_p,
        backend=backend,
    )
    if draws.top_k is None:
        return sample(logits, top_k=top_k)
    values, tokens = likeliest(in_sorting_order(logits), top_k)
    places = sample(jnp.where(jnp.arange(top_k) < draws.top_k[:, None], values, -jnp.inf))
    return jnp.where(places < 0, -1, jnp.take_along_axis(tokens, places[:, None], axis=1)[:, 0])
