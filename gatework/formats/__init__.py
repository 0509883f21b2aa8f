"""Number formats, rounding, quantized weights, and a model's precision policy."""

from gatework.formats.policy import Precision
from gatework.formats.quantized import Quantized
from gatework.formats.rounding import round_to

__all__ = ["Precision", "Quantized", "round_to"]
