"""Where the model that is being traced runs, and how the matrix at hand rounds.

A linear layer is called with its input alone, since a user's module may wrap it. It finds the
model's backend, mesh and policy here, so that the model is the only one to hold them.
"""

from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import Array, DTypeLike, Float

from gatework.formats.rounding import key_of, round_to
from gatework.formats.unpacked import Unpacked, group_for
from gatework.formats.vocabulary import FormatLike, number_format
from gatework.layers.weights import dense, shape_of
from gatework.ops.accumulate import accumulated
from gatework.ops.backends import Backend


class Placement(NamedTuple):
    backend: Backend = "auto"
    mesh: Mesh | None = None
    weight_format: FormatLike | None = None
    accumulator: tuple[FormatLike, int] | None = None
    seed: int | None = None
    input_format: FormatLike | None = None  # an fp8 one, which the product itself rounds x to

    @property
    def rounds(self) -> bool:
        return self.weight_format is not None or self.accumulator is not None

    def as_used(self, weight: Any, dtype: DTypeLike) -> Any:
        """The weight in its format, if it has one. A packed weight is first unpacked to `dtype`."""
        if (format := self.weight_format) is None:
            return weight
        if isinstance(target := number_format(format), Unpacked):  # in the groups of `quantize`
            if not (group := group_for(target.format, target.group_size, shape_of(weight)[-1])):
                return weight
            format = target.format.name, group
        return round_to(dense(weight, dtype), format, key=key_of(self.seed))

    def accumulated(self, x: Float[Array, "*batch in"], weight: Any) -> Float[Array, "*batch out"]:
        assert self.accumulator is not None
        return accumulated(x, dense(weight, x.dtype), *self.accumulator, self.seed)


# Set by `with placement(...)`, and read as `placement.value`. It is part of jit's cache key.
placement = jax.make_user_context(Placement())
