"""What the TPU kernels share: the tile size, the dtypes that load, and the matrix unit."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, DTypeLike, Int32

type Ref = Any

SUBLANES, LANES = 8, 128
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


def iota(shape: tuple[int, ...], axis: int) -> Int32[Array, "..."]:
    return lax.broadcasted_iota(jnp.int32, shape, axis)
