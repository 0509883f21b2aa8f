import errno
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import graphs, ops
from gatework.formats.schemes import quantize_array, scheme
from gatework.graphs import compiled
from tests.exported import assert_names_no_folder, run_with_jax_alone
from tests.files import AWKWARD, files_limited_to

pytestmark = pytest.mark.versions


def test_shapeless_traces_once_for_each_dtype_rank_and_pattern():
    @compiled(shapeless=True)
    def scaled_sum(x, y):
        return (x + y) * (10 if x.shape[0] == 1 else 1)

    def traces_after(x_shape, y_shape, dtype=np.float32):
        x, y = np.ones(x_shape, dtype), np.full(y_shape, 2, dtype)
        np.testing.assert_array_equal(scaled_sum(x, y=y), (x + y) * (10 if len(x) == 1 else 1))
        return scaled_sum.trace_count

    assert [traces_after(s, s) for s in ((4, 4), (2, 9), (7, 3))] == [1, 1, 1]
    assert [traces_after((1, n), (5, n)) for n in (3, 8)] == [2, 2]
    assert [traces_after((3, n), ()) for n in (2, 5)] == [3, 3]
    assert traces_after((2, 2), (2, 2), np.float16) == 4
    assert traces_after((0, 3), (3,)) == 5


def test_plain_graphs_trace_for_each_shape_and_static_value():
    @compiled(static_argnums=1)
    def power(x, exponent):
        return x**exponent + len(range(x.shape[0]))

    assert power(np.full(2, 3.0), 2).tolist() == power(np.full(2, 3.0), 2).tolist() == [11, 11]
    assert power(np.full(1, 3.0), exponent=2).tolist() == [10]
    assert power(np.full(2, 3.0), 3).tolist() == [29, 29]
    assert power.trace_count == 3


def test_stated_shapes_static_arguments_and_pytrees():
    @compiled(shapeless=True, shapes=("..., k", "k, n"), static_argnames="negate")
    def product(pair, negate=False):
        return {"y": (-1 if negate else 1) * pair[0] @ pair[1]}

    for k, negate, traces in (2, False, 1), (5, False, 1), (1, False, 2), (5, True, 3):
        result = product((np.ones((3, k)), np.ones((k, 4))), negate=negate)["y"]
        assert (result == (-k if negate else k)).all() and product.trace_count == traces
    with pytest.raises(ValueError, match="size 3 cannot be 'k'"):
        product((np.ones((3, 2)), np.ones((3, 4))))


def test_transforms_inline_the_body():
    square = compiled(shapeless=True)(lambda x: x * x)
    assert jax.vmap(jax.grad(square))(jnp.arange(3.0)).tolist() == [0, 2, 4]
    assert square.trace_count == 0


@pytest.mark.parametrize(
    "body", [lambda x: sum(x[i] for i in range(x.shape[0])), lambda x: x if x.shape[0] > 4 else -x]
)
def test_a_body_that_needs_a_size_is_told_so(body):
    with pytest.raises(ValueError, match="needs a concrete size"):
        compiled(shapeless=True)(body)(np.ones(3))


def test_ops_run_in_a_shapeless_graph():
    best = compiled(shapeless=True, shapes="..., 8")(lambda x: ops.route(x, 1).indices)
    assert [best(np.eye(8)[:n]).ravel().tolist() for n in (2, 3)] == [[0, 1], [0, 1, 2]]
    assert best.trace_count == 1


def test_export_serves_other_sizes(tmp_path):
    example = np.ones((1, 8), jnp.bfloat16)
    graphs.swiglu.export(tmp_path / "swiglu", example, example, rounding="activation")
    loaded = graphs.load(tmp_path / "swiglu")
    for shape in (1, 1), (5, 3):
        gate, x = np.random.default_rng(0).standard_normal((2, *shape)).astype(jnp.bfloat16)
        np.testing.assert_array_equal(
            loaded(gate, x), graphs.swiglu(gate, x, rounding="activation")
        )
    assert jax.grad(lambda gate: loaded(gate, example).sum())(0 * example)[0, 0] == 0.5
    (tmp_path / "cut").write_bytes((tmp_path / "swiglu").read_bytes()[:200])
    with pytest.raises(ValueError, match="cut is not a whole exported graph"):
        graphs.load(tmp_path / "cut")


def test_a_file_is_replaced_whole_and_any_damage_is_refused(tmp_path):
    square, x = compiled(lambda x: x * x), np.float32([3])
    for name in AWKWARD[:2]:
        square.export(path := tmp_path / name, x)
    whole = path.read_bytes()
    assert_names_no_folder(path)
    with pytest.raises(OSError) as error, files_limited_to(100):
        compiled(lambda x: -x).export(path, x)
    assert error.value.errno == errno.EFBIG and graphs.load(path)(x) == 9
    assert len(list(tmp_path.iterdir())) == 2

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]

    # Bytes 4 to 11 only say that there is a checksum, and the program is whole without them.
    damages = [flipped(at) for at in (0, *range(12, len(whole), 7))]
    damages += [whole[:size] for size in (0, 3, 10, 14, 200, len(whole) - 1)]
    for damaged in *damages, bytes(512) + whole[512:], whole[:-512] + bytes(512):
        (tmp_path / "copy").write_bytes(damaged)
        with pytest.raises(ValueError, match="copy is not a whole exported graph: it is damaged"):
            graphs.load(tmp_path / "copy")


def test_graphs_run_with_jit_disabled(tmp_path):
    seen = []

    @compiled(shapeless=True, static_argnames="power")
    def raised(x, power):
        seen.append(float(x[0]))  # which no tracer allows
        return x**power

    gate, x = np.float32([[1, -2]]), np.float32([[3, 4]])
    sigmoid = 1 / (1 + np.exp(-np.float64(gate)))
    with jax.disable_jit():
        assert raised(jnp.float32([3, 4]), power=2).tolist() == [9, 16] and seen == [3]
        np.testing.assert_allclose(graphs.swiglu(gate, x), gate * sigmoid * x, rtol=1e-6)
        weights = np.ones(2, np.float32), np.eye(2, dtype=np.float32), np.ones(2, np.float32)
        assert graphs.affine_router(x, *weights, k=1, backend="xla").indices.tolist() == [[1]]
        graphs.sigmoid_gate.export(tmp_path / "gate", gate, x)
        loaded = graphs.load(tmp_path / "gate")
        np.testing.assert_allclose(loaded(gate, x), sigmoid * x, rtol=1e-6)
        slope = jax.grad(lambda x: loaded(gate, x).sum())(x)
        np.testing.assert_allclose(slope, sigmoid, rtol=1e-6)


@pytest.mark.exhaustive
def test_jax_alone_runs_every_built_in_graph_at_new_sizes(tmp_path):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    router = normal(64), quantize_array(normal(16, 64), scheme("affine8")), normal(16)
    arguments = {
        "packed_swiglu": lambda rows, width: [normal(rows, 2 * width)],
        "logit_softcap": lambda rows, width: [normal(rows, width), np.float32(width)],
        "affine_router": lambda rows, _: [normal(rows, 64), *router],
    }
    calls, direct = {}, []
    for name in graphs.__all__:
        if isinstance(graph := getattr(graphs, name), graphs.Graph):
            make = arguments.get(name, lambda *shape: [normal(*shape), normal(*shape)])
            graph.export(tmp_path / name, *make(2, 4))
            calls[tmp_path / name] = jax.tree.leaves(inputs := make(5, 7))
            plain = {"backend": "xla"} if name == "affine_router" else {}  # as a file holds it
            direct.append(jax.tree.leaves(graph(*inputs, **plain)))
    assert len(calls) == 7
    for results, wanted in zip(run_with_jax_alone(calls), direct, strict=True):
        np.testing.assert_allclose(results, wanted, rtol=1e-6)
    with pytest.raises(ValueError, match="shapes do not match"):
        graphs.load(tmp_path / "swiglu")(normal(2, 3), normal(2, 4))


def test_the_router_is_traced_once_for_any_number_of_tokens():
    before, weights = graphs.affine_router.trace_count, (np.ones(8), np.eye(5, 8), np.ones(5))
    for tokens in 2, 3, 5:
        x = np.eye(tokens, 8, dtype=np.float32)
        routing = graphs.affine_router(x, *(w.astype(x.dtype) for w in weights), k=1, backend="xla")
        assert routing.indices.ravel().tolist() == list(range(tokens))
    assert graphs.affine_router.trace_count == before + 1


def test_a_file_that_the_first_release_exported_still_runs():
    swiglu = graphs.load(Path(__file__).parent / "fixtures" / "exported_swiglu.bin")
    gate, x = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)
    np.testing.assert_allclose(swiglu(gate, x), gate / (1 + np.exp(-gate)) * x, rtol=1e-6)
