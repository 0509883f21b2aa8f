"""Number formats, rounding, and a model's precision policy."""

from gatework.formats.policy import Precision
from gatework.formats.rounding import round_to

__all__ = ["Precision", "round_to"]
