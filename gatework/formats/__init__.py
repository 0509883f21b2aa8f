"""Number formats, rounding, quantized weights, and a model's precision policy."""

from gatework.formats.policy import Precision
from gatework.formats.quantized import Quantized
from gatework.formats.rounding import round_to
from gatework.formats.scaled import Scaled

__all__ = ["Precision", "Quantized", "Scaled", "round_to"]
