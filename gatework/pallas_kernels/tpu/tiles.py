"""What the TPU kernels share: the tile size, the dtypes that load, and the matrix unit."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, DTypeLike, Float, Int32

type Ref = Any

SUBLANES, LANES = 8, 128
INT_MIN, INT_MAX = -(2**31), 2**31 - 1
# Half of the smallest VMEM among the supported chips.
_VMEM_BYTES = 32 * 2**20


def options(*semantics: Any) -> pltpu.CompilerParams:
    """`semantics` says of each grid axis whether it is "parallel" or "arbitrary" (in order)."""
    return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=_VMEM_BYTES)


def operand_dtype(*dtypes: DTypeLike) -> Any:
    """A TPU neither loads nor multiplies float16, so all but bfloat16 goes as float32."""
    return jnp.bfloat16 if all(dtype == jnp.bfloat16 for dtype in dtypes) else jnp.float32


def multiply(subscripts: str, left: Array, right: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """A product on the matrix unit, of operands cast to `dtype`, accumulated in float32."""
    return jnp.einsum(
        subscripts,
        left.astype(dtype),
        right.astype(dtype),
        precision="highest" if dtype == jnp.float32 else "default",
        preferred_element_type=jnp.float32,
    )


def pad_to_multiple(x: Array, axis: int, multiple: int, value: float = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths, constant_values=value)


def iota(shape: tuple[int, ...], axis: int) -> Int32[Array, "..."]:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def ordered_bits(x: Float[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """Integers in the order of these float32 numbers, with -0 equal to 0."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, INT_MIN - bits, bits)
