"""The kernel workloads: their inputs, the bytes they must move, and a check of their results.

Nothing here imports JAX or PyTorch, so that both sides run the same work in separate processes.
"""

import dataclasses
import functools

import gguf
import ml_dtypes
import numpy as np

from tests import references

VOCABULARY, EXPERTS, TOP_EXPERTS = 248320, 256, 8
DELTA_HEADS = (16, 32, 128, 128)
CHECKED_OUTPUTS = 256
ENDS = [0, 1, -2, -1]


@dataclasses.dataclass
class Delta:
    batch: int
    length: int  # 1 is the decode step

    @property
    def name(self):
        if self.length == 1:
            return f"gated delta step, batch {self.batch}"
        return f"gated delta, {self.batch}x{self.length}"

    def inputs(self):
        q, k, v, g, beta = references.delta_inputs(0, self.batch, self.length, *DELTA_HEADS)
        state = np.random.default_rng(1).standard_normal((self.batch, *DELTA_HEADS[1:]), np.float32)
        return *(x.astype(ml_dtypes.bfloat16) for x in (q, k, v)), g, beta, state

    def bytes_moved(self, inputs):
        return sum(x.nbytes for x in inputs) + inputs[2].nbytes + inputs[5].nbytes

    def error(self, inputs, results):
        """Relative error in norm, for the last row's slowest and fastest pair of value heads."""
        out, state = references.gated_delta(*checked_heads(*inputs[:6]), keep_every=2**20)[:2]
        actual = results[0].reshape(inputs[2].shape)[-1:, :, ENDS], results[1][-1:, ENDS]
        return max(map(references.relative_error, actual, (out, state)))

    tolerance = 5e-3


@dataclasses.dataclass
class DeltaGradient(Delta):
    """The results, then every gradient. The peer's time is that of its forward pass alone."""

    @property
    def name(self):
        return f"gated delta and its gradient, {self.batch}x{self.length}"

    def inputs(self):
        """The rule's own, then the cotangents of its two results."""
        arrays, rng = super().inputs(), np.random.default_rng(2)
        shapes = arrays[2].shape, arrays[5].shape
        return *arrays, bfloat16_normal(rng, *shapes[0]), rng.standard_normal(shapes[1], np.float32)

    def bytes_moved(self, inputs):
        return 2 * sum(x.nbytes for x in inputs)

    def error(self, inputs, results):
        """The worst of any result or gradient, over the same heads."""
        forward = super().error(inputs, results)
        if len(results) == 2:
            return forward
        arrays, gradients = checked_heads(*inputs[:6]), checked_heads(*results[2:])
        exact = references.delta_gradients(arrays, (inputs[6][-1:, :, ENDS], inputs[7][-1:, ENDS]))
        return max(forward, *map(references.relative_error, gradients, exact))


@dataclasses.dataclass
class DeltaLayer:
    """The step, from a layer's projection: with the convolution, the unit norms and the gates."""

    batch: int

    @property
    def name(self):
        return f"convolution and gated delta step, batch {self.batch}"

    def inputs(self):
        *arrays, a_log, dt_bias = references.delta_layer_inputs(0, self.batch, *DELTA_HEADS[:3])
        state = Delta(self.batch, 1).inputs()[5]
        return *(x.astype(ml_dtypes.bfloat16) for x in arrays), a_log - 2, dt_bias, state

    def bytes_moved(self, inputs):
        return sum(x.nbytes for x in inputs) + inputs[1].nbytes + inputs[5].nbytes

    def error(self, inputs, results):
        arrays = references.convolved_token(*inputs[:5], DELTA_HEADS[0])[:5]
        return Delta(self.batch, 1).error((*arrays, inputs[5]), results)

    tolerance = 5e-3


@dataclasses.dataclass
class WholeDeltaLayer(DeltaLayer):
    """On to its gated norm."""

    eps = 1e-6

    @property
    def name(self):
        return f"delta layer's step with its norm, batch {self.batch}"

    def inputs(self):
        return *super().inputs(), bfloat16_normal(np.random.default_rng(2), DELTA_HEADS[3])

    def error(self, inputs, results):
        arrays = *inputs[:2], inputs[5], *inputs[2:5], inputs[6]
        out, _, state = references.delta_layer(*arrays, DELTA_HEADS[0], self.eps)
        return max(map(references.relative_error, results, (out, state)))


def checked_heads(q, k, v, g, beta, state):
    per_token = (x[-1:, :, ENDS] for x in (v, g, beta))
    return *(x[-1:, :, [0, -1]] for x in (q, k)), *per_token, state[-1:, ENDS]


@dataclasses.dataclass
class Route:
    tokens: int

    @property
    def name(self):
        return f"sigmoid route, {self.tokens} x {EXPERTS}, k {TOP_EXPERTS}"

    def inputs(self):
        rng = np.random.default_rng(0)
        bias = 0.1 * rng.standard_normal(EXPERTS, np.float32)
        return rng.standard_normal((self.tokens, EXPERTS), np.float32), bias

    def bytes_moved(self, inputs):
        return inputs[0].nbytes + self.tokens * TOP_EXPERTS * 8

    def error(self, inputs, results):
        """The worst error in a weight, or in the merit of a choice: near ties may swap."""
        scores = references.sigmoid(references.f64(inputs[0]))
        best = references.route(inputs[0], TOP_EXPERTS, "sigmoid", inputs[1])[0]
        chosen = results[0].astype(int)
        merits = [np.take_along_axis(scores + inputs[1], ids, 1) for ids in (best, chosen)]
        weights = np.take_along_axis(scores, chosen, 1)
        weights /= weights.sum(axis=1, keepdims=True)
        return max(np.abs(merits[0] - merits[1]).max(), np.abs(results[1] - weights).max())

    tolerance = 1e-6


@dataclasses.dataclass
class Sample:
    batch: int
    top_k: int
    top_p = 0.9

    @property
    def name(self):
        return f"sample, {f'k {self.top_k}, ' if self.top_k else ''}p 0.9, batch {self.batch}"

    def inputs(self):
        rng = np.random.default_rng(0)
        logits = 3 * rng.standard_normal((self.batch, VOCABULARY), np.float32)
        return logits, rng.random(self.batch, np.float32)

    def bytes_moved(self, inputs):
        return inputs[0].nbytes

    def error(self, inputs, results):
        """The share of rows whose token breaks the sampling rule."""
        cuts = {"top_k": self.top_k, "top_p": self.top_p}
        rows = zip(*inputs, results[0].astype(int).tolist(), strict=True)
        return np.mean([t not in references.allowed_tokens(x, u, **cuts) for x, u, t in rows])

    def error_of_own_draw(self, inputs, results):
        """For a peer that draws its own uniforms: the share of tokens outside the nucleus."""
        logits = inputs[0]
        last = [references.allowed_tokens(row, 1.0, 1.0, self.top_k, self.top_p) for row in logits]
        rows = zip(logits, results[0].astype(int), last, strict=True)
        return np.mean([row[token] < row[list(ends)].min() for row, token, ends in rows])

    tolerance = 0.0


def bfloat16_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)


@dataclasses.dataclass
class Linear:
    format: str
    rows: int
    width: int
    outputs: int
    copies = 8  # of the weight, taken in turn: together they are far larger than the L2 cache

    @property
    def name(self):
        return f"{self.format} linear, {self.width} to {self.outputs}, rows {self.rows}"

    def inputs(self):
        """x, and the weight as a file holds it."""
        rng = np.random.default_rng(0)
        x = bfloat16_normal(rng, self.rows, self.width)
        if self.format == "q8_0":
            weight = rng.standard_normal((self.outputs, self.width), np.float32)
            return x, gguf.quantize(weight, gguf.GGMLQuantizationType.Q8_0)
        words = rng.integers(2**32, size=(self.outputs, self.width // 8), dtype=np.uint32)
        scales = bfloat16_normal(rng, self.outputs, self.width // 64)
        return x, words, scales, -8 * scales

    def dense(self, inputs):
        if self.format == "q8_0":
            return gguf.dequantize(inputs[1], gguf.GGMLQuantizationType.Q8_0)
        codes = inputs[1][..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15
        scales, biases = (x.astype(np.float32).repeat(64, axis=1) for x in inputs[2:])
        return codes.reshape(self.outputs, -1).astype(np.float32) * scales + biases

    def bytes_moved(self, inputs):
        return sum(x.nbytes for x in inputs) + 2 * self.rows * self.outputs

    def error(self, inputs, results):
        """Relative error in norm, over outputs spread across the weight."""
        some = slice(None, None, max(self.outputs // CHECKED_OUTPUTS - 1, 1))
        exact = references.f64(inputs[0]) @ references.f64(self.dense(inputs)[some]).T
        return references.relative_error(results[0][:, some], exact)

    tolerance = 5e-3


@functools.lru_cache(1)
def expert_weights(shape):
    rng = np.random.default_rng(1)
    return np.stack([bfloat16_normal(rng, *shape[1:]) for _ in range(shape[0])])


@dataclasses.dataclass
class Grouped:
    """Rows that are already sorted by expert, each times its expert's weight."""

    rows: int
    shape: tuple[int, int, int] = (EXPERTS, 1024, 2048)

    @property
    def name(self):
        return "grouped product, {0} x ({2} to {1}), rows {3}".format(*self.shape, self.rows)

    def inputs(self):
        rng = np.random.default_rng(0)
        experts = np.sort(rng.integers(self.shape[0], size=self.rows, dtype=np.int32))
        return bfloat16_normal(rng, self.rows, self.shape[2]), expert_weights(self.shape), experts

    def bytes_moved(self, inputs):
        x, weights, experts = inputs
        return x.nbytes + len(set(experts)) * weights[0].nbytes + 2 * self.rows * self.shape[1]

    def error(self, inputs, results):
        """Relative error in norm, over rows spread across the experts."""
        x, weights, experts = inputs
        some = range(0, self.rows, max(self.rows // CHECKED_OUTPUTS, 1))
        exact = [references.f64(weights[experts[n]]) @ references.f64(x[n]) for n in some]
        return references.relative_error(results[0][list(some)], np.array(exact))

    tolerance = 5e-3


@dataclasses.dataclass
class Attention:
    """A row's last queries, over a full cache. The heads are Qwen3.5-9B's."""

    batch: int
    keys: int
    queries: int = 1
    heads: tuple[int, int, int] = (16, 4, 256)

    @property
    def name(self):
        queries = "one query" if self.queries == 1 else f"{self.queries} queries"
        return f"attention for {queries}, batch {self.batch}, {self.keys} keys"

    @property
    def scale(self):
        return self.heads[2] ** -0.5

    def inputs(self):
        rng, (heads, key_heads, size) = np.random.default_rng(0), self.heads
        k, v = (bfloat16_normal(rng, self.batch, self.keys, key_heads, size) for _ in "kv")
        offsets = np.full(self.batch, self.keys - self.queries, np.int32)
        return bfloat16_normal(rng, self.batch, self.queries, heads, size), k, v, offsets

    def bytes_moved(self, inputs):
        return sum(x.nbytes for x in inputs) + inputs[0].nbytes

    def error(self, inputs, results):
        """The worst relative error of a head of the last row."""
        exact = references.attention(*(x[-1:] for x in inputs), self.scale)
        return references.worst_error(results[0][-1:], exact)

    tolerance = 5e-3


@dataclasses.dataclass
class AttentionInputs:
    """Qwen3.5-9B's norms and rotation of one token, and its place in the cache."""

    name = "attention's inputs, batch 1"
    heads, gated, q_norm, k_norm, value_eps, gain = 16, True, (1e-6, 1.0), (1e-6, 1.0), None, 1.0
    frequencies, wraps = tuple(1e7 ** (-n / 32) for n in range(32)), False

    def inputs(self):
        shapes = (1, 1, 40, 256), (1, 256, 4, 256), (1, 256, 4, 256), (256,), (256,)
        rng = np.random.default_rng(0)
        arrays = [bfloat16_normal(rng, *shape) for shape in shapes]
        return *arrays[:3], np.int32([100]), tuple(arrays[3:])

    def bytes_moved(self, inputs):
        return 2 * 24 * inputs[4][0].nbytes

    def error(self, inputs, results):
        exact = references.attention_inputs(self, *inputs)
        return max(map(references.worst_error, results, exact))

    tolerance = 5e-3


WORKLOADS = [
    Attention(1, 256),
    Attention(1, 32768),
    Attention(128, 1024),
    Attention(1, 1024, 64),
    Attention(1, 32768, 64),
    AttentionInputs(),
    Delta(1, 8192),
    Delta(4, 4096),
    DeltaGradient(1, 8192),
    Delta(1, 1),
    Delta(64, 1),
    DeltaLayer(1),
    DeltaLayer(64),
    WholeDeltaLayer(1),
    WholeDeltaLayer(64),
    Route(1),
    Route(8192),
    Sample(1, 50),
    Sample(64, 50),
    Sample(1, 0),
    Sample(64, 0),
    *(
        Linear(format, rows, *sizes)
        for format in ("q8_0", "affine4")
        for sizes in ((4096, 12288), (12288, 4096))
        for rows in (1, 16, 2048)
    ),
    *map(Grouped, (8, 512, 65536)),
]


def chosen(words):
    """The workloads whose names hold one of these words, or all."""
    return [work for work in WORKLOADS if not words or any(word in work.name for word in words)]
