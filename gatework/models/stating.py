"""What a blank model's layers are, for a writer to state in another tool's terms."""

from gatework.layers import Decoder
from gatework.layers.attention import Attention
from gatework.models.config import FULL, SLIDING
from gatework.models.gguf import Entries

_TRAINED = "original_max_position_embeddings"


def attention_of(model: Decoder, sliding: bool) -> Attention | None:
    """The first with a window, or the first without."""
    mixers = (layer.mixer for layer in model.layers if isinstance(layer.mixer, Attention))
    return next((mixer for mixer in mixers if bool(mixer.window) == sliding), None)


def layer_types(model: Decoder, other: str = "") -> list[str]:
    """`other` names a mixer that is not attention."""
    mixers = [layer.mixer for layer in model.layers]
    return [(SLIDING if m.window else FULL) if isinstance(m, Attention) else other for m in mixers]


def period_of(kinds: list[str]) -> int | None:
    """n, if the layers of full attention are every nth."""
    period = [*kinds, FULL].index(FULL) + 1
    regular = all((kind == FULL) == (n % period == 0) for n, kind in enumerate(kinds, 1))
    return period if regular else None


def rope_of(model: Decoder, sliding: bool) -> Entries:
    """As `rope_parameters`, with what it inherits. Empty if no layer is of this kind."""
    if (mixer := attention_of(model, sliding)) is None:
        return {}
    rope = {name: value for name, value in mixer.rotary.settings.items() if value is not None}
    trained = model.config.get(_TRAINED) or rope.get(_TRAINED)
    idle = {"type", _TRAINED}
    if rope.get("partial_rotary_factor") == 1:
        idle.add("partial_rotary_factor")
    if not (rope.get("mscale") and rope.get("mscale_all_dim")):
        idle |= {"mscale", "mscale_all_dim"}
    rope = {name: value for name, value in rope.items() if name not in idle}
    if rope.get("rope_type") in ("llama3", "yarn"):
        return {"factor": model.context / trained, **rope, _TRAINED: trained}
    return rope
