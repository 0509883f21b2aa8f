"""Times gatework's kernels and its plain JAX forms. Prints one JSON record a line."""

import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import timed
from benchmarks.workloads import (
    DELTA_HEADS,
    TOP_EXPERTS,
    Attention,
    AttentionInputs,
    Delta,
    DeltaGradient,
    DeltaLayer,
    Grouped,
    Linear,
    Route,
    Sample,
    WholeDeltaLayer,
    chosen,
)
from gatework import ops
from gatework.formats import Quantized
from gatework.ops import backends, prepare_attention
from gatework.ops.attention import _cudnn, _Settings, attention
from gatework.ops.delta_layer import Memory, Settings, Weights, layer_step
from gatework.ops.fusable import each_row
from gatework.ops.prepare_delta import prepare_delta
from gatework.ops.tiles import for_kernel, worth_sorting


def copy_bandwidth():
    """Bytes read and written in a microsecond."""
    data = jax.random.normal(jax.random.key(0), (2**28,), jnp.float32)
    return 2 * data.nbytes / timed(jnp.negative, data)[1]


# Each of these gives the results and the time, or None if the backend has no such form.


def delta(work, backend, *inputs):
    if work.length > 1:
        return timed(functools.partial(sequence, backend), *inputs)
    token, state = [x[:, 0] for x in inputs[:5]], jax.new_ref(inputs[5])

    @jax.jit
    def in_place(token):
        out, state[...] = ops.gated_delta_step(*token, state[...], backend=backend)
        return out

    results = in_place(token), state[...]
    return results, timed(in_place, token)[1]


def sequence(backend, q, k, v, g, beta, state):
    return ops.gated_delta(q, k, v, g, beta, initial_state=state, backend=backend)


def delta_gradient(work, backend, *inputs):
    def call(*inputs):
        results, pullback = jax.vjp(functools.partial(sequence, backend), *inputs[:6])
        return *results, *pullback(inputs[6:])

    return timed(call, *inputs)


def delta_layer(work, backend, projected, history, *rest):
    history, state, keys = jax.new_ref(history), jax.new_ref(rest[-1]), DELTA_HEADS[::2]

    @jax.jit
    def in_place(x, weights):
        inputs, history[...] = prepare_delta(x, history[...], *weights, keys=keys, backend=backend)
        token = (array[:, 0] for array in inputs)
        out, state[...] = ops.gated_delta_step(*token, state[...], backend=backend)
        return out

    results = in_place(projected, rest[:-1]), state[...]
    return results, timed(in_place, projected, rest[:-1])[1]


def whole_delta_layer(work, backend, projected, history, *rest):
    if backend == "tpu" or (backend == "gpu" and backends.why_not_hopper()):
        return None
    history, state = jax.new_ref(history), jax.new_ref(rest[3])
    settings, weights = Settings(DELTA_HEADS[::2], work.eps, 0.0), Weights(*rest[:3], rest[4])

    @jax.jit
    def in_place(x, weights):
        memory = Memory(history[...], state[...])
        out, (history[...], state[...], _) = layer_step(settings, x, memory, weights, backend)
        return out

    results = in_place(projected, weights), state[...]
    return results, timed(in_place, projected, weights)[1]


def attention_inputs(work, backend, projected, keys, values, *rest):
    if backend == "tpu":
        return None
    keys, values = jax.new_ref(keys), jax.new_ref(values)
    settings = prepare_attention.Settings(
        *(getattr(work, name) for name in prepare_attention.Settings._fields)
    )
    call = functools.partial(prepare_attention.prepare_attention, settings, backend=backend)

    @jax.jit
    def in_place(x, rest):
        q, keys[...], values[...] = call(x, keys[...], values[...], *rest)
        return q

    results = in_place(projected, rest), keys[...], values[...]
    return results, timed(in_place, projected, rest)[1]


def route(work, backend, *inputs):
    def call(logits, bias):
        return ops.route(logits, TOP_EXPERTS, score="sigmoid", bias=bias, backend=backend)

    return timed(call, *inputs)


def sample(work, backend, *inputs):
    def call(logits, uniform):
        cuts = {"top_k": work.top_k, "top_p": work.top_p}
        return (ops.sample(logits, uniform=uniform, backend=backend, **cuts),)

    return timed(call, *inputs)


def linear(work, backend, x, *stored):
    def call(x, weights):
        return [ops.linear(x, weight, backend=backend) for weight in weights]

    if work.format == "q8_0":
        weight = Quantized.from_q8_0(*stored)
    else:
        weight = Quantized.from_mlx(*stored, bits=4, group_size=64)
    results, time = timed(call, x, [jax.tree.map(jnp.copy, weight) for _ in range(work.copies)])
    return results, time / work.copies


def grouped(work, backend, x, weights, experts):
    """As for the peer, putting the rows in order is not timed."""
    if backend == "xla":
        return None
    if backend == "gpu" and not worth_sorting(len(experts), 1, len(weights)):
        return timed(lambda *a: [each_row(*a, x.dtype)[:, 0]], x, weights, experts[:, None])
    tiles = for_kernel(backend, experts[:, None], x.dtype, weights)
    call = backends.kernels(backend, "products").grouped
    out, time = timed(call, x[tiles.tokens], weights, tiles.experts, tiles.used)
    return [tiles.of_pairs(out)], time


def attend(work, backend, *inputs):
    def call(q, k, v, offsets):
        if backend != "cuDNN":
            return [attention(q, k, v, offsets, scale=work.scale, backend=backend)]
        if work.queries > 1:  # its causal mask cannot follow a cache, so that takes two calls
            return [_cudnn(_Settings(work.scale, None), q, k, v, offsets, None)]
        lengths = {
            "query_seq_lengths": jnp.ones_like(offsets),
            "key_value_seq_lengths": offsets + 1,
        }
        return [jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **lengths)]

    return timed(call, *inputs)


FORMS = {
    Attention: attend,
    AttentionInputs: attention_inputs,
    Delta: delta,
    DeltaGradient: delta_gradient,
    DeltaLayer: delta_layer,
    WholeDeltaLayer: whole_delta_layer,
    Route: route,
    Sample: sample,
    Linear: linear,
    Grouped: grouped,
}


def records(work, backends):
    inputs = work.inputs()
    has_cudnn = isinstance(work, Attention) and "gpu" in backends  # the one peer that runs in JAX
    for backend in [*backends, "cuDNN"] if has_cudnn else backends:
        if measured := FORMS[type(work)](work, backend, *jax.device_put(inputs)):
            results, time = measured
            yield {
                "work": work.name,
                "by": "kernel" if backend in ("gpu", "tpu") else backend,
                "time": time,
                "error": float(work.error(inputs, [np.asarray(x) for x in results])),
                "bytes": work.bytes_moved(inputs),
            }


def main():
    print(json.dumps({"card": jax.devices()[0].device_kind, "bandwidth": copy_bandwidth()}))
    obstacles = {"gpu": backends.why_not_ampere(), "tpu": backends.why_not_tpu(), "xla": None}
    for work in chosen(sys.argv[1:]):
        for record in records(work, [name for name in obstacles if not obstacles[name]]):
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
