import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gatework import ops
from tests.conftest import further, on_gpu
from tests.ops import combination
from tests.references import allowed_tokens

inf, nan = np.inf, np.nan


def assert_follows_rule(tokens, logits, top_k=0, **per_row):
    logits = np.asarray(logits)
    for row, token in enumerate(tokens.tolist()):
        settings = {name: float(values[row]) for name, values in per_row.items()}
        assert token in allowed_tokens(logits[row], top_k=top_k, **settings), (row, settings)


def drawn(backend, logits, **settings):
    """Pads the logits to one shape, so that several tests share one program."""
    rows, vocabulary = logits.shape
    logits = np.pad(logits, ((0, 4 - rows), (0, 6 - vocabulary)), constant_values=-inf)
    settings = {"temperature": 1, "top_p": 1, "min_p": 0} | settings
    per_row = {name: np.resize(np.float32(value), 4) for name, value in settings.items()}
    return ops.sample(logits, backend=backend, **per_row).tolist()[:rows]


@pytest.mark.parametrize(
    ("rows", "vocabulary", "dtype", "top_k"),
    [
        further(2, 1, "float32", 0),
        further(6, 1001, "float32", 0),
        further(6, 300, "bfloat16", 40),
        combination(2, 8200, "float16", 0),
        further(3, 4000, "bfloat16", 7),
        combination(11, 40, "bfloat16", 0),
        pytest.param(64, 248320, "bfloat16", 50, marks=on_gpu),
        pytest.param(64, 49155, "float32", 1, marks=on_gpu),
        pytest.param(64, 248320, "float32", 0, marks=on_gpu),
        pytest.param(64, 262144, "bfloat16", 5000, marks=on_gpu),
    ],
)
def test_follows_the_rule(backend, rows, vocabulary, dtype, top_k):
    rng = np.random.default_rng(vocabulary)
    spread, centre = rng.choice([0.01, 1, 4], (rows, 1)), rng.choice([0, -50, 8], (rows, 1))
    logits = jnp.asarray(centre + spread * rng.standard_normal((rows, vocabulary)), dtype)
    per_row = {
        "uniform": rng.random(rows, np.float32),
        "temperature": rng.choice(np.float32([0.3, 1, 2.5]), rows),
        "top_p": rng.choice(np.float32([0.2, 0.9, 1]), rows),
        "min_p": rng.choice(np.float32([0, 0, 0.1]), rows),
    }
    tokens = ops.sample(logits, top_k=top_k, backend=backend, **per_row)
    assert tokens.dtype == jnp.int32
    assert_follows_rule(tokens, logits, top_k, **per_row)


def test_mass_is_summed_accurately_over_a_large_vocabulary():
    logits = np.random.default_rng(0).standard_normal((2, 248320), np.float32)
    per_row = {"uniform": np.float32([0.999, 0.5]), "top_p": np.float32([1, 0.95])}
    assert_follows_rule(ops.sample(logits, **per_row), logits, **per_row)


@pytest.mark.exhaustive_if_interpreted
def test_ties_are_in_order_of_position(backend):
    logits = np.tile(np.float32([-0.0, -inf, 0, 0, nan, -0.0, 0, 0]), (6, 1))
    uniform, top_p = np.float32([0, 0.25, 0.26, 1, 1, 0.6]), np.float32([1, 1, 1, 1, 0.5, 0.6])
    tokens = ops.sample(logits, uniform=uniform, top_k=4, top_p=top_p, backend=backend)
    assert tokens.tolist() == [0, 0, 2, 5, 2, 2]


@pytest.mark.exhaustive_if_interpreted
def test_ties_are_in_order_of_position_across_a_large_vocabulary(backend):
    """The last tie shares its tile with the best token."""
    logits, ties = np.full((4, 70000), -inf, np.float32), [3, 40000, 66000, 69001]
    logits[:, ties], logits[:, 69000] = 0, 1e-3
    uniform = np.float32([0.1, 0.4, 0.6, 0.9])
    tokens = ops.sample(logits, uniform=uniform, top_k=4, backend=backend)
    assert tokens.tolist() == [69000, *ties[:3]]


@pytest.mark.versions
def test_the_last_draw_stays_inside_each_cut(backend):
    logits = np.tile(np.float32([-1e30, 2, 1e-9, 0, -3, -inf]), (4, 1))
    cuts = {"top_p": np.float32([1, 0.8, 1, 1]), "min_p": np.float32([0, 0, 0.1, 1])}
    assert drawn(backend, logits, uniform=1.0, **cuts) == [4, 2, 3, 1]


def test_the_draw_spans_the_whole_of_the_last_token(backend):
    """The nucleus weighs 9. Taking 7.5, which top_p asks for, would give the token before."""
    logits, uniform = (
        np.tile(np.log(np.float32([2, 4, 1, 3])), (3, 1)),
        np.float32([0.4, 0.5, 0.85]),
    )
    assert drawn(backend, logits, uniform=uniform, top_p=0.75) == [1, 3, 0]


@pytest.mark.exhaustive_if_interpreted
def test_tiny_top_p_keeps_the_best(backend):
    logits = jnp.array([0, 3, 1], jnp.bfloat16)
    assert ops.sample(logits, uniform=0.99, top_p=1e-8, backend=backend) == 1


@pytest.mark.parametrize("temperature", [further(0.0), further(1.0)])
def test_rows_with_infinities_and_nan(backend, temperature):
    logits = np.float32([[-inf] * 4, [nan] * 4, [-inf, 0, -inf, -inf], [nan, 9, inf, inf]])
    tokens = ops.sample(logits, uniform=0.9, temperature=temperature, backend=backend)
    assert tokens.tolist() == [-1, -1, 1, 2]


@pytest.mark.exhaustive_if_interpreted
def test_tiny_temperatures(backend):
    logits = jnp.array([[3, 11, -inf]] * 3, jnp.float16)
    temperature = np.float32([0, 1e-5, 1e-38])
    assert (
        ops.sample(logits, uniform=1.0, temperature=temperature, backend=backend).tolist()
        == [1] * 3
    )


@pytest.mark.exhaustive_if_interpreted
def test_sorted_candidates(backend):
    rng = np.random.default_rng(2)
    values = -np.sort(rng.standard_normal((5, 37), np.float32))
    indices = rng.permutation(5 * 37).reshape(5, 37)
    uniform, values[4] = rng.random(5, np.float32), -inf
    tokens = ops.sample_sorted(
        values, indices, uniform, temperature=0.7, top_p=0.8, backend=backend
    )
    for row in range(4):
        places = allowed_tokens(values[row], uniform[row], temperature=0.7, top_p=0.8)
        assert tokens[row] in indices[row, list(places)]
    assert tokens[4] == -1


@pytest.mark.exhaustive
def test_keys_under_vmap_and_traced_settings(backend):
    logits = np.tile(np.linspace(0, 1, 200, dtype=np.float32), (4, 1))
    keys = jax.vmap(jax.random.key)(jnp.array([7, 8, 7, 7]))

    def draw(logits, key, top_p):
        return ops.sample(logits, key, top_p=top_p, backend=backend)

    tokens = jax.jit(jax.vmap(draw))(logits, keys, np.float32([0.9, 0.9, 0.9, 1.5]))
    assert tokens[:3].tolist() == ops.sample(logits, keys, top_p=0.9, backend="xla")[:3].tolist()
    assert tokens[0] == tokens[2] != tokens[1]
    assert tokens[3] == -1


@pytest.mark.exhaustive_if_interpreted
def test_a_token_is_a_constant_under_grad(backend):
    def chosen(logits, temperature):
        return logits[ops.sample(logits, uniform=0.0, temperature=temperature, backend=backend)]

    to_logits, to_temperature = jax.grad(chosen, (0, 1))(jnp.array([0.0, 3, 1]), 0.5)
    assert (to_logits.tolist(), to_temperature) == ([0, 1, 0], 0)


def test_one_key_draws_each_row_by_its_probability():
    probabilities = np.float32([0.1, 0.6, 0.3])
    tokens = ops.sample(np.tile(np.log(probabilities), (20000, 1)), jax.random.PRNGKey(0))
    np.testing.assert_allclose(np.bincount(tokens) / 20000, probabilities, atol=0.015)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": nan}, "temperature=nan"),
        ({"temperature": "hot"}, "temperature='hot'"),
        ({"top_p": 0}, "top_p=0"),
        ({"top_p": np.array([0.5, 1.5])}, "top_p=1.5"),
        ({"min_p": 2}, "min_p=2"),
        ({"top_k": -1}, "top_k=-1"),
        ({"uniform": 1.5}, "uniform=1.5"),
        ({"uniform": np.zeros(3)}, r"uniform has shape \(3,\)"),
        ({"uniform": None}, "pass key or uniform"),
        ({"uniform": None, "key": 3}, "not a random key"),
        ({"key": jax.random.key(0)}, "not both"),
        ({"logits": np.zeros((2, 0))}, "holds no token"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.sample(**{"logits": np.zeros((2, 4)), "uniform": 0.5} | change)
