"""The formats of packed weights. A new one is a file here, and an entry in the list below."""

from gatework.formats.packed.affine import AFFINE
from gatework.formats.packed.protocol import PackedFormat
from gatework.formats.packed.q8_0 import Q8_0

_ALL: list[PackedFormat] = [Q8_0, *AFFINE.values()]
FORMATS = {format.name: format for format in _ALL}
