"""The formats of packed weights. A new one is a file here, and an entry in the list below."""

from gatework.formats.packed.affine import AFFINE
from gatework.formats.packed.ggml import GGML
from gatework.formats.packed.k_quants import K_QUANTS
from gatework.formats.packed.protocol import PackedFormat
from gatework.formats.packed.small_floats import SMALL_FLOATS

_ALL: list[PackedFormat] = [*AFFINE.values(), *GGML, *K_QUANTS, *SMALL_FLOATS]
FORMATS = {format.name: format for format in _ALL}
