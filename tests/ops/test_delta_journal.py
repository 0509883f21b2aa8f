import functools

import jax
import numpy as np
import pytest

from gatework import ops
from gatework.ops.delta_journal import SLOTS, empty_journal, journaled_step
from tests import references
from tests.conftest import ON_GPU, kernels_runnable, on_gpu
from tests.ops import combination
from tests.ops.test_gated_delta import BAR, HEAD, inputs, random_state


@pytest.mark.parametrize(
    ("backend", "dtype", "sizes"),
    [
        ("xla", "float32", (3, 11, 1, 2, 32, 64)),
        combination("gpu", "float32", (2, 4, 1, 2, 32, 128)),
        pytest.param("gpu", "bfloat16", (37, 20, 16, 32, 128, 128), marks=on_gpu),
        pytest.param("gpu", "float16", (9, 20, 2, 6, 96, 192), marks=on_gpu),
    ],
)
def test_steps_from_any_position_follow_the_recurrence(backend, dtype, sizes):
    arrays, start = inputs(dtype, *sizes), random_state(*sizes)
    positions = SLOTS - sizes[1] + np.arange(sizes[0], dtype=np.int32) * 9 + 4 * SLOTS
    state, journal, outs = start, empty_journal(start, sizes[2], dtype), []
    step = jax.jit(functools.partial(journaled_step, backend=backend))
    with kernels_runnable(backend):
        for t in range(sizes[1]):
            out, state, journal = step([x[:, t] for x in arrays], state, journal, positions + t)
            outs.append(out)
    expected = references.gated_delta(*arrays, start)
    references.assert_close(np.stack(outs, axis=1), expected[0], BAR[dtype])
    # The first row has just written its state, and the second has a token in its journal.
    references.assert_close(state[0], expected[1][0], BAR["float32"], axis=HEAD)
    assert references.relative_error(state[1], expected[1][1]) > 0.01
    if ON_GPU and backend == "gpu":
        for t, out in enumerate(outs):
            plain, start = ops.gated_delta_step(*(x[:, t] for x in arrays), start)
            np.testing.assert_array_equal(out, plain)
