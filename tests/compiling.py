"""Compiles for a device that is not here, with abstract weights."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

import gatework as gw
from gatework.generation import sampling
from gatework.generation.options import Settings
from gatework.generation.programs import programs_for
from gatework.layers.weights import named_weights
from gatework.transforms.shard import sharding_of
from tests.ops.test_backends import spec


def placed(tree, sharding):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compile_generation(config, whole, mesh=None, batch=1, piece=64, capacity=1024, **options):
    """The prefill and the decode step that `generate_tokens` would run.

    `whole` places an array on one device, if there is no mesh.
    """
    model = jax.eval_shape(lambda: gw.from_config(config, mesh=mesh, **options))
    if mesh:
        whole = NamedSharding(model.mesh, PartitionSpec())
    for path, weight in named_weights(model):
        value = weight.get_value()
        weight.set_value(placed(value, sharding_of(model, path, value) or whole))
    weights, structure = jax.tree.flatten(model)
    programs = programs_for(structure)
    start = programs.start.lower(weights, batch, capacity)
    layout = (
        start.compile().output_shardings if mesh else jax.tree.map(lambda _: whole, start.out_info)
    )
    cache = jax.tree.map(placed, start.out_info, layout)
    draws, top_k = sampling.resolve(Settings("test", model, batch, {"top_k": 50, "top_p": 0.9}))
    tokens, last = spec(batch, piece, dtype="int32"), spec(batch, dtype="int32")
    return (
        programs.prefill.lower(weights, cache, *placed((tokens, last), whole)).compile(),
        programs.decode.lower(weights, cache, *placed((last, draws), whole), top_k).compile(),
    )


def peak_bytes(program):
    """By the compiler's own analysis."""
    memory = program.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    working = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return memory.argument_size_in_bytes + results + working
