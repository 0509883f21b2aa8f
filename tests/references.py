"""The ops' definitions in float64 NumPy. The benchmarks check their results against these too."""

import numpy as np


def f64(x):
    return np.asarray(x).astype(np.float64)


def relative_error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


def worst_error(actual, expected, axis=-1, floor=0.0):
    """The largest relative error of one vector along `axis`: one head of one token, say.

    A vector that cancels to almost nothing keeps the rounding errors of its terms. So an error is
    relative to the vector's own norm, or to the root mean square of all norms if that is larger.
    `floor` is the least norm that the whole array counts as having. A NaN gives NaN.
    """
    actual, expected = f64(actual), f64(expected)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    if not expected.size:
        return 0.0
    errors, sizes = (np.square(x).sum(axis) for x in (actual - expected, expected))
    sizes = np.maximum(sizes, max(sizes.mean(), floor**2 / sizes.size, 1e-200))
    return np.sqrt(errors / sizes).max()


def assert_close(actual, expected, bar, axis=-1):
    """The whole array is within `bar`, and each vector along `axis` within three times that."""
    whole, worst = worst_error(actual, expected, None), worst_error(actual, expected, axis)
    assert whole < bar, f"the array is off by {whole:.2g}, and the bar is {bar:.2g}"
    assert worst < 3 * bar, f"one vector is off by {worst:.2g}, and the bar is {3 * bar:.2g}"


def assert_gradients(gradients, loss, arrays, bar=1e-4):
    """Compares each gradient with a difference of the float64 `loss`, in a random direction."""
    rng = np.random.default_rng(0)
    for index, gradient in enumerate(map(f64, gradients)):
        direction, ends = rng.standard_normal(gradient.shape), []
        for step in 1e-6, -1e-6:
            moved = [f64(x) for x in arrays]
            moved[index] += step * direction
            ends.append(loss(*moved))
        slope = (ends[0] - ends[1]) / 2e-6
        # The norm is the slope's standard deviation over directions.
        assert abs((gradient * direction).sum() - slope) <= bar * np.linalg.norm(gradient), index


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def route(
    logits, k, score="softmax", bias=None, normalize=True, scale=1.0, expert_scale=None, eps=None
):
    x = f64(logits)
    if score == "sigmoid":
        scores = sigmoid(np.clip(x, -80, 80))
    else:
        scores = np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))
    merit = x if bias is None else scores + f64(bias)
    indices = np.argsort(-merit, axis=-1, kind="stable")[..., :k]
    weights = np.take_along_axis(scores, indices, axis=-1)
    if normalize:
        total = weights.sum(axis=-1, keepdims=True)
        weights = weights / (np.maximum(total, 2.0**-14) if eps is None else total + eps)
    return indices, weights * scale * (1 if expert_scale is None else f64(expert_scale)[indices])


def allowed_tokens(row, uniform, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, slack=1e-5):
    """The tokens that the sampling rule gives when each target may move by `slack` of the mass."""
    row = np.where(np.isnan(f64(row)), -np.inf, f64(row))
    order = np.argsort(-row, kind="stable")[: top_k or None]
    order = order[row[order] > -np.inf]
    weights = np.exp((row[order] - row[order[0]]) / temperature)
    running = np.cumsum(weights)
    margin, last = slack * running[-1], np.count_nonzero(weights >= min_p) - 1
    ends = np.minimum(
        np.searchsorted(running, top_p * running[-1] + np.array([-margin, margin])), last
    )
    first, final = np.searchsorted(running, uniform * running[ends] + np.array([-margin, margin]))
    return set(order[first : min(final, ends[1]) + 1].tolist())


def gated_delta(q, k, v, g, beta, initial_state=None, mask=None, segment_ids=None, scale=None,
                head_order="grouped", keep_every=1):  # fmt: skip
    """Gives outputs, the final state, the state before every `keep_every`th token, new values."""
    q, k, v, g, beta = map(f64, (q, k, v, g, beta))
    batch, length, heads, _ = v.shape
    key_heads, key_size = k.shape[2:]
    source = np.arange(heads)
    source = source % key_heads if head_order == "tiled" else source // (heads // key_heads)
    shape = (batch, heads, key_size, v.shape[3])
    final = np.zeros(shape) if initial_state is None else f64(initial_state)
    out, new_values = np.zeros_like(v), np.zeros_like(v)
    kept = np.zeros((batch, -(-length // keep_every), *shape[1:]))
    for row, state in enumerate(final):
        segment = None
        for t in range(length):
            if t % keep_every == 0:
                kept[row, t // keep_every] = state
            if mask is not None and not mask[row][t]:
                continue
            if segment_ids is not None:
                state *= segment in (None, segment_ids[row][t])
                segment = segment_ids[row][t]
            key, query = k[row % len(k), t, source], q[row % len(q), t, source]
            state *= np.exp(g[row, t])[:, None, None]
            new_values[row, t] = beta[row, t, :, None] * (v[row, t] - (key[:, None] @ state)[:, 0])
            state += key[:, :, None] * new_values[row, t, :, None]
            out[row, t] = (query[:, None] @ state)[:, 0]
    return out * (key_size**-0.5 if scale is None else scale), final, kept, new_values


def delta_gradients(arrays, cotangents, mask=None, segment_ids=None, scale=None, **order):
    q, k, v, g, beta, _ = arrays = [f64(x) for x in arrays]
    _, final, states, written = gated_delta(*arrays, mask, segment_ids, scale, **order)
    states = np.concatenate([states, final[:, None]], axis=1)
    d_out, d_state = map(f64, cotangents)
    d_out *= k.shape[-1] ** -0.5 if scale is None else scale
    d_q, d_k, d_v, d_g, d_beta = map(np.zeros_like, arrays[:5])
    heads, key_heads = np.arange(v.shape[2]), k.shape[2]
    tiled = order.get("head_order") == "tiled"
    source = heads % key_heads if tiled else heads // (len(heads) // key_heads)
    for row, d in enumerate(d_state):
        places = np.arange(v.shape[1]) if mask is None else np.flatnonzero(mask[row])
        for n, t in reversed(list(enumerate(places))):
            at, of_q, of_k = (row, t), (row % len(q), t, source), (row % len(k), t, source)
            decay = np.exp(g[at])[:, None, None]
            if segment_ids is not None and n > 0:
                decay = decay * (segment_ids[at] == segment_ids[row, places[n - 1]])
            decayed = decay * states[at]
            np.add.at(d_q, of_q, np.matvec(states[row, t + 1], d_out[at]))
            d += q[of_q][:, :, None] * d_out[at][:, None]
            d_written = np.vecmat(k[of_k], d)
            d_beta[at] = np.vecdot(d_written, v[at] - np.vecmat(k[of_k], decayed))
            d_v[at] = beta[at][:, None] * d_written
            np.add.at(d_k, of_k, np.matvec(d, written[at]) - np.matvec(decayed, d_v[at]))
            d -= k[of_k][:, :, None] * d_v[at][:, None]
            d_g[at] = (d * decayed).sum(axis=(1, 2))
            d *= decay
    return d_q, d_k, d_v, d_g, d_beta, d_state


def delta_inputs(seed, batch, length, key_heads, heads, key_size, value_size):
    """Float32 q, k, v, g and beta as a model makes them: unit keys, fast and slow heads."""
    rng = np.random.default_rng(seed)
    q, k = rng.standard_normal((2, batch, length, key_heads, key_size), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = rng.standard_normal((batch, length, heads, value_size), np.float32)
    rates = np.geomspace(0.003, 1, heads, dtype=np.float32)
    g = -rates * rng.random((batch, length, heads), np.float32)
    return q, k, v, g, rng.random((batch, length, heads), np.float32)


def delta_layer_inputs(seed, batch, key_heads, heads, size, width=4):
    """Float32 arguments of `convolved_token`."""
    rng, channels = np.random.default_rng(seed), (2 * key_heads + heads) * size
    shapes = (batch, 1, channels + heads * (size + 2)), (batch, width - 1, channels)
    return [
        rng.standard_normal(s, np.float32) for s in (*shapes, (channels, 1, width), heads, heads)
    ]


def convolved_token(projected, history, taps, a_log, dt_bias, key_heads):
    """Gives q, k, v, g, beta and the next history, where keys and values have one size."""
    projected, heads = f64(projected), len(a_log)
    window = np.concatenate([f64(history), projected[..., : len(taps)]], axis=1)
    mixed = np.einsum("bwc,cw->bc", window, f64(taps)[:, 0])
    mixed = (mixed * sigmoid(mixed)).reshape(len(mixed), 1, 2 * key_heads + heads, -1)
    q, k, v = np.split(mixed, [key_heads, 2 * key_heads], axis=2)
    q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    strength, step = np.split(projected[..., -2 * heads :], 2, axis=-1)
    g = -np.exp(f64(a_log)) * np.logaddexp(0, step + f64(dt_bias))
    return q, k, v, g, sigmoid(strength), window[:, 1:]


def delta_layer(projected, history, state, taps, a_log, dt_bias, scale, key_heads, eps):
    """Gives the gated, normed heads, the next history and the next state."""
    *inputs, after = convolved_token(projected, history, taps, a_log, dt_bias, key_heads)
    out, state = gated_delta(*inputs, state)[:2]
    out *= f64(scale) / np.sqrt((out * out).mean(axis=-1, keepdims=True) + eps)
    gate = f64(projected)[..., len(taps) : -2 * len(a_log)].reshape(out.shape)
    return out * gate * sigmoid(gate), after, state


def experts(x, indices, weights, gate_up, down):
    x, out = f64(x), np.zeros(np.shape(x))
    for place in np.ndindex(np.shape(indices)):
        gate, up = np.split(f64(gate_up[indices[place]]) @ x[place[:-1]], 2)
        out[place[:-1]] += weights[place] * (
            f64(down[indices[place]]) @ (gate * sigmoid(gate) * up)
        )
    return out


def attention_inputs(settings, projected, keys, values, positions, weights):
    def normed(x, eps):
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)

    def prepared(x, norm, weight):
        x = normed(x, norm[0]) * (norm[1] + f64(weight)) if norm else x
        turns = np.exp(1j * positions[:, None, None, None] * np.array(settings.frequencies))
        pairs = len(settings.frequencies)
        z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turns * settings.gain
        return np.concatenate([z.real, z.imag, x[..., 2 * pairs :]], axis=-1)

    x, keys, values, stride = f64(projected), f64(keys), f64(values), 1 + settings.gated
    first, count = settings.heads * stride, keys.shape[2]
    k, v = prepared(x[:, :, first : first + count], settings.k_norm, weights[1]), x[:, :, -count:]
    for row, position in enumerate(positions):
        if position >= keys.shape[1] and not settings.wraps:
            continue
        keys[row, position % keys.shape[1]] = k[row, 0]
        values[row, position % keys.shape[1]] = (
            normed(v[row, 0], settings.value_eps) if settings.value_eps else v[row, 0]
        )
    return prepared(x[:, :, :first:stride], settings.q_norm, weights[0]), keys, values


def attention(q, k, v, offsets, scale, window=None):
    groups = q.shape[2] // k.shape[2]
    q, k, v = f64(q), np.repeat(f64(k), groups, axis=2), np.repeat(f64(v), groups, axis=2)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    age = (
        np.reshape(offsets, (-1, 1, 1, 1)) + np.arange(q.shape[2])[:, None] - np.arange(k.shape[2])
    )
    scores = np.where((age >= 0) & (age < (window or np.inf)), scale * q @ k.mT, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True) @ v).swapaxes(1, 2)
