"""The attention mixer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, DTypeLike, Float

from gatework import graphs
from gatework.formats.stored import Stored, values_of
from gatework.formats.vocabulary import ignores_order
from gatework.layers.kv_cache import HEADS, KVCache, Ring, Visible
from gatework.layers.linear import Linear
from gatework.layers.mesh import Split
from gatework.layers.norm import RMSNorm
from gatework.layers.pages import Pages
from gatework.layers.rotary import Rotary
from gatework.layers.run import Run
from gatework.ops.attention import attention
from gatework.ops.fusion import fuses
from gatework.ops.norm import rms_norm
from gatework.ops.pattern import mixed_by, pattern_of
from gatework.ops.prepare_attention import Settings, has_kernel, prepare_attention

type KeysAndValues = KVCache | Pages | None
type Prepared = tuple[Float[Array, "B T H D"], Visible, KeysAndValues]

_PREPARED = "mixer.queries", "mixer.keys", "mixer.values"
_PATTERN, _BY_HEAD = "mixer.pattern", "batch heads"


class Attention(nnx.Module):
    """Causal attention with grouped key heads.

    Args:
        heads: query heads, key heads, and their size.
        bias, out_bias: for the projections. The output's follows `bias`, unless it is given.
        norm: makes the norms of the query and key heads, if there are any.
        gated: each head's query is followed by a gate for its output.
        projects: "qk" uses the keys' projection for the values too. "q" uses the keys and
            values of the latest layer with the same `kind`, and keeps no cache.
        kind: only a layer that has one shares its keys and values.
        value_eps: normalises the values, with this epsilon and no weight.
    """

    def __init__(
        self,
        hidden: int,
        heads: tuple[int, int, int],
        rotary: Rotary,
        *,
        scale: float | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        norm: Callable[[int], RMSNorm] | None = None,
        gated: bool = False,
        window: int | None = None,
        projects: Literal["qkv", "qk", "q"] = "qkv",
        kind: str = "",
        value_eps: float | None = None,
    ) -> None:
        self.heads, self.key_heads, self.head_size = heads
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        outputs = (2 * queries if gated else queries, keys, keys)[: len(projects)]
        self.qkv = Linear(hidden, *outputs, bias=bias)
        out_bias = bias if out_bias is None else out_bias
        self.out = Linear(queries, hidden, bias=out_bias, split_by="inputs")
        self.q_norm = norm(self.head_size) if norm else None
        self.k_norm = norm(self.head_size) if norm and projects != "q" else None
        self.rotary, self.gated, self.window = rotary, gated, window
        self.scale = self.head_size**-0.5 if scale is None else scale
        self.projects, self.kind, self.value_eps = projects, kind, value_eps

    @property
    def sites(self) -> tuple[str, ...]:
        own = () if self.projects == "q" else ("keys", "values")
        names = "qkv.input", "queries", *own, "pattern", "heads", "out.input"
        return tuple(f"mixer.{name}" for name in names)

    def init_cache(self, batch: int, max_length: int, dtype: DTypeLike) -> KeysAndValues:
        if self.projects == "q":
            return None
        slots = self.window or max_length
        slots = slots if jax.export.is_symbolic_dim(max_length) else min(slots, max_length)
        keys, values = (
            jnp.zeros((batch, slots, self.key_heads, self.head_size), dtype) for _ in "kv"
        )
        return Ring(keys, values, self.window) if self.window else KVCache(keys, values)

    def placed(self, cache: KeysAndValues, mesh: Mesh | None, batch: int) -> KeysAndValues:
        return cache and cache.placed(Split(mesh, batch=batch, heads=self.key_heads))

    def __call__(
        self, x: Float[Array, "B T hidden"], cache: KeysAndValues, run: Run
    ) -> tuple[Float[Array, "B T hidden"], KeysAndValues]:
        projected = run.spread(run.project("mixer.qkv", self.qkv, x))
        tokens = projected.shape[:2]
        split = Split(run.mesh, batch=tokens[0], heads=self.key_heads)
        heads = split.constrain(projected, "batch").reshape(*tokens, -1, self.head_size)
        q, keys_and_values = jnp.split(heads, [self.heads * (1 + self.gated)], axis=2)
        if self.gated:
            q, gate = jnp.unstack(q.reshape(*tokens, self.heads, 2, self.head_size), axis=3)
        at_once = self._at_once(heads, cache, run)
        q, seen, cache = at_once or self._in_turn(q, keys_and_values, cache, run, split)
        if self.kind:
            run.shared[self.kind] = seen
        attend = self._through_pattern if run.wants(_PATTERN) else self._fused
        out = run.site("mixer.heads", attend(q, seen, run, split), "spread")
        if self.gated:
            out = graphs.sigmoid_gate(gate, out, rounding=run.precision.rounding)
        return run.project("mixer.out", self.out, run.pack(out.reshape(*tokens, -1))), cache

    def _at_once(self, heads: Array, cache: KeysAndValues, run: Run) -> Prepared | None:
        """One kernel for a token, unless something needs a value that it would hide."""
        norms = self.q_norm, self.k_norm
        own = type(self.rotary) is Rotary and {*map(type, norms)} <= {RMSNorm, type(None)}
        plain = run.length == 1 and run.counts is None and run.mesh is None and fuses(run.backend)
        hides = run.precision.kv_cache is not None or any(map(run.wants, _PREPARED))
        if hides or not (own and plain and type(cache) in (KVCache, Ring)):
            return None
        assert isinstance(cache, KVCache) and run.offsets is not None
        q_norm, k_norm = (None if norm is None else (norm.eps, norm.offset) for norm in norms)
        rest = self.rotary.frequencies, self.rotary.gain, cache.wraps
        settings = Settings(self.heads, self.gated, q_norm, k_norm, self.value_eps, *rest)
        weights = tuple(None if norm is None else norm.weight[...] for norm in norms)
        arrays: Any = heads, cache.keys, cache.values, run.offsets, weights
        if not (cache.visible_as_stored() and has_kernel(settings, *arrays)):
            return None
        q, keys, values = prepare_attention(settings, *arrays, backend=run.backend)
        cache = dataclasses.replace(cache, keys=keys, values=values)
        return q, cache.up_to(run.offsets), cache

    def _in_turn(
        self, q: Array, keys_and_values: Array, cache: KeysAndValues, run: Run, split: Split
    ) -> Prepared:
        q = self.rotary(self.q_norm(q) if self.q_norm else q, run.positions)
        q = run.site("mixer.queries", q, "spread")
        if self.projects == "q":
            return q, run.shared[self.kind], cache
        narrow = cache is not None and isinstance(cache.keys, Stored)
        new = split.constrain(self._keys_and_values(keys_and_values, run, narrow), HEADS)
        if cache is None:
            return q, Visible(new.keys, new.values, None, self.window), None
        seen, cache = cache.append(new, run, split)
        return q, seen, cache

    def _fused(self, q: Array, seen: Visible, run: Run, split: Split) -> Float[Array, "B T H D"]:
        # backend="gpu" would refuse the shapes that only plain JAX takes.
        backend = "auto" if run.backend == "gpu" else run.backend
        attend = functools.partial(attention, scale=self.scale, window=seen.window, backend=backend)
        mapped = split.map(attend, (HEADS, HEADS, HEADS, "batch", "batch"), HEADS)
        return mapped(q, seen.keys, seen.values, seen.offsets, seen.pages)

    def _through_pattern(
        self, q: Array, seen: Visible, run: Run, split: Split
    ) -> Float[Array, "B T H D"]:
        weigh = functools.partial(pattern_of, scale=self.scale, window=seen.window)
        mapped = split.map(weigh, (HEADS, HEADS, "batch", "batch"), (_BY_HEAD, "batch"))
        pattern, mask = mapped(q, values_of(seen.keys), seen.offsets, seen.pages)
        if (format := run.precision.format_at(_PATTERN)) is not None:
            in_ring = run.offsets is not None and self.window and mask.shape[-1] >= self.window
            if in_ring and (run.precision.seed is not None or not ignores_order(format)):
                raise ValueError(
                    "Precision: a sliding window's cache holds its keys in no fixed order, so its "
                    "pattern takes no seed, groups or function. Use a float format, a table or "
                    "Scaled(..., 'row') there, or call the model with no cache."
                )
            # One more hidden key, so that a row's range holds 0 whether or not a token follows.
            by_token = jnp.pad(pattern.swapaxes(1, 2), [(0, 0)] * 3 + [(0, 1)])
            pattern = run.rounded(_PATTERN, by_token, format, "spread")[..., :-1].swapaxes(1, 2)
        token_axes = (2, 3) if run.offsets is None else (2,)
        pattern = run.tapped(_PATTERN, jnp.where(mask, pattern, 0), token_axes)
        mix = split.map(mixed_by, (_BY_HEAD, "batch", HEADS, "batch"), HEADS)
        return mix(pattern, mask, values_of(seen.values), seen.pages)

    def _keys_and_values(
        self, heads: Float[Array, "B T heads D"], run: Run, narrow: bool
    ) -> KVCache:
        k, v = heads[:, :, : self.key_heads], heads[:, :, -self.key_heads :]
        k = self.rotary(self.k_norm(k) if self.k_norm else k, run.positions)
        if self.value_eps is not None:
            v = rms_norm(v, self.value_eps).astype(v.dtype)
        if narrow:
            run.require_no_patch("mixer.keys", "mixer.values")
            return KVCache(run.stored("cached keys", k), run.stored("cached values", v))
        k = run.rounded("cached keys", k, run.precision.kv_cache, "spread")
        v = run.rounded("cached values", v, run.precision.kv_cache, "spread")
        return KVCache(run.site("mixer.keys", k, "spread"), run.site("mixer.values", v, "spread"))
