"""A tokenizer and its end tokens, from a GGUF file's metadata and to it."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gatework.checkpoints.files import warn
from gatework.checkpoints.safetensors.settings import end_tokens
from gatework.checkpoints.tokenizer import note_template_files, transformers
from gatework.layers import Decoder

type Merges = list[tuple[str, str]]

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_END_ROLES = "eos", "eot", "eom"
# A file names one end token, so llama.cpp knows the others by their text, whatever their type.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<eos>", "<turn|>", "<end_of_turn>", "<|tool_response>"),
}


class _Splitting(NamedTuple):
    """How text is cut into words before byte-level merges. A file holds only a name for it."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False
    composes: bool = False  # Unicode's NFC

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, as_bytes])


def _words(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}|"
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _words(r"\p{L}", r"\p{N}{1,3}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 olmo": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting((_LLAMA3,), True, True),
        "dbrx smaug-bpe": _Splitting((_LLAMA3,)),
        "tekken": _Splitting((_TEKKEN,), True, True),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{L}", r"\p{N}"),), composes=True),
        "qwen35": _Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),), composes=True),
    }.items()
    for name in names.split()
}

_FALLING_BACK = "llama", "gemma4"  # the kinds of vocabulary that spell unknown characters in bytes
# No two splittings cut this alike.
_PROBE = (
    "We'RE here, it's 1234567 o'clock!\n\n  Indented\tline  \n nai\u0308ve naïve नमस्ते 日本語 😀 "
    "camelCase a/b.\n/c\r\n  12  (the quick brown fox)"
)


def tokenizer(metadata: Mapping[str, Any], source: str) -> Any:
    """None if the file has no vocabulary, or one of a kind that is not known here."""
    stated = _stated(metadata)
    kind, splitting = stated.get("model"), _SPLITTINGS.get(stated.get("pre", ""))
    if kind in (None, "none", "no_vocab"):
        return None
    if kind == "gpt2" and splitting:
        core, adds_bos = _byte_level(stated, splitting), splitting.adds_bos
    elif kind in _FALLING_BACK:
        core, adds_bos = _with_byte_fallback(stated), True
    else:
        warn(
            f"{source} has a tokenizer of the kind {kind!r}, {stated.get('pre')!r}, which gatework "
            "cannot build, so it is None. Use transformers' AutoTokenizer on the original model."
        )
        return None
    special = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    core.add_tokens(
        [
            AddedToken(text, normalized=False, special=special[kind])
            for text, kind in _typed(stated)
            if kind in special
        ]
    )
    roles = {
        f"{role}_token": stated["tokens"][token]
        for role, key in _ROLES.items()
        if 0 <= (token := stated.get(f"{key}_token_id", -1)) < len(stated["tokens"])
    }
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": text
        for key, text in metadata.items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    built = transformers().PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=templates if templates.keys() - {"default"} else templates.get("default"),
        # Early Gemma 4 files say no, and the model does not work without one.
        add_bos_token=kind == "gemma4" or stated.get("add_bos_token", adds_bos),
        add_eos_token=stated.get("add_eos_token", False),
        **roles,
    )
    note_template_files(built, source)
    return built


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    stated = _stated(metadata)
    ends = {stated.get(f"{role}_token_id") for role in _END_ROLES} - {None}
    ends |= {token for token, text in enumerate(stated.get("tokens", [])) if text in _ENDS}
    return {"eos_token_id": sorted(ends)}


def metadata_of(original: Any, model: Decoder, architecture: str) -> dict[str, Any]:
    """The inverse of `tokenizer` and `generation_config`."""
    if original is None:
        return _prefixed({"model": "none"} | _ends(end_tokens(model), []))
    core: Any = getattr(original, "backend_tokenizer", None)
    entries = json.loads(core.to_str())["model"] if core else {}
    if entries.get("type") != "BPE":
        raise _unwritable("is not a byte-pair encoding")
    stated = _tokens(original, model.vocabulary, entries["byte_fallback"])
    if entries["byte_fallback"]:
        kind = architecture if architecture in _FALLING_BACK else _FALLING_BACK[0]
        stated |= _stated_fallback(core, entries, stated["tokens"], kind)
    else:
        stated |= _stated_byte_level(core, entries)
    added = original.encode("a")
    stated["add_bos_token"] = added[:1] == [original.bos_token_id]
    stated["add_eos_token"] = added[-1:] == [original.eos_token_id]
    for role, key in _ROLES.items():
        if (token := getattr(original, f"{role}_token_id")) is not None:
            stated[f"{key}_token_id"] = token
    stated |= _ends([original.eos_token_id, *end_tokens(model)], stated["tokens"])
    metadata = _prefixed(stated) | _templates(original.chat_template)
    if tokenizer(metadata, "").encode(_PROBE) != original.encode(_PROBE):
        raise _unwritable("would give other tokens from a GGUF file")
    return metadata


def _unwritable(fault: str) -> ValueError:
    return ValueError(
        f"save: the tokenizer {fault}, so format='gguf' cannot hold it. Pass tokenizer=None for a "
        "file that takes only ids."
    )


def _tokens(original: Any, count: int, falls_back: bool) -> dict[str, Any]:
    """llama.cpp needs a token for each row of the embedding."""
    texts = {token: text for text, token in original.get_vocab().items()}
    added, unknown = original.added_tokens_decoder, original.unk_token_id
    # A tokenizer may add a token for images, past the end of its text model's vocabulary.
    if any(token >= count and token not in added for token in texts):
        raise _unwritable(f"has {len(texts)} tokens, and the model has {count}")

    def kind(token: int) -> TokenType:
        if token not in texts:
            return TokenType.UNUSED
        if falls_back and re.fullmatch("<0x[0-9A-F]{2}>", texts[token]):
            return TokenType.BYTE
        if falls_back and token == unknown:
            return TokenType.UNKNOWN
        if token in added:
            return TokenType.CONTROL if added[token].special else TokenType.USER_DEFINED
        return TokenType.NORMAL

    return {
        "tokens": [texts.get(token, f"[PAD{token}]") for token in range(count)],
        "token_type": [int(kind(token)) for token in range(count)],
    }


def _stated_byte_level(core: Tokenizer, entries: Mapping[str, Any]) -> dict[str, Any]:
    words = core.pre_tokenizer and core.pre_tokenizer.pre_tokenize_str(_PROBE)
    names = [
        name
        for name, splitting in _SPLITTINGS.items()
        if splitting.pre_tokenizer().pre_tokenize_str(_PROBE) == words
    ]
    if not names:
        raise _unwritable("cuts text into words in a way that gatework knows no GGUF name for")
    name = max(names, key=lambda name: _SPLITTINGS[name].whole_words == entries["ignore_merges"])
    composes = bool(core.normalizer) and core.normalizer.normalize_str("i\u0308") == "ï"
    merges = list(map(" ".join, entries["merges"]))
    return {"model": "gpt2", "pre": name, "merges": merges, "normalizer.nfc": composes}


def _stated_fallback(
    core: Tokenizer, entries: Mapping[str, Any], tokens: list[str], kind: str
) -> dict[str, Any]:
    prefixed = core.encode("a", add_special_tokens=False).tokens[0].startswith((_SPACE, "<0xE2>"))
    stated = {"model": kind, "add_space_prefix": prefixed}
    if kind != "llama":
        return stated | {"merges": list(map(" ".join, entries["merges"]))}
    # A token scores by its first merge.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(entries["merges"])))}
    return stated | {"scores": [-ranks.get(text, len(entries["merges"])) for text in tokens]}


def _ends(ends: Iterable[int | None], tokens: list[str]) -> dict[str, int]:
    """A file has keys for three, and llama.cpp knows some others by their text."""
    listed = [end for end in dict.fromkeys(ends) if end is not None and end >= 0]
    listed[1:] = [end for end in listed[1:] if not _ENDS.intersection(tokens[end : end + 1])]
    if lost := listed[len(_END_ROLES) :]:
        warn(f"save: GGUF has no place for so many end tokens, and leaves out {lost}.")
    return {f"{role}_token_id": end for role, end in zip(_END_ROLES, listed, strict=False)}


def _templates(stored: str | Mapping[str, str] | None) -> dict[str, Any]:
    named = dict(stored) if isinstance(stored, Mapping) else {"default": stored}
    default = named.pop("default", None)
    metadata: dict[str, Any] = {f"{_TEMPLATE}.{name}": text for name, text in named.items()}
    if named:
        metadata[f"{_TEMPLATE}s"] = list(named)
    return metadata | ({_TEMPLATE: default} if default else {})


def _prefixed(stated: Mapping[str, Any]) -> dict[str, Any]:
    return {_PREFIX + key: value for key, value in stated.items()}


def _stated(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}


def _typed(stated: Mapping[str, Any]) -> list[tuple[str, int]]:
    tokens = stated.get("tokens", [])
    kinds = stated.get("token_type", [TokenType.NORMAL] * len(tokens))
    return [
        (text, TokenType.CONTROL if text in _ENDS and kind == TokenType.NORMAL else kind)
        for text, kind in zip(tokens, kinds, strict=True)
    ]


def _byte_level(stated: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    ids, merges = _ids(stated), _listed_merges(stated)
    core = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if stated.get("normalizer.nfc", splitting.composes):
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer, core.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return core


def _with_byte_fallback(stated: Mapping[str, Any]) -> Tokenizer:
    """SentencePiece's kind: merges of characters, with bytes for those that it lacks."""
    ids, scored = _ids(stated), stated["model"] == "llama"
    merges = _merges_by_score(stated, ids) if scored else _listed_merges(stated)
    unknown = next((text for text, kind in _typed(stated) if kind == TokenType.UNKNOWN), None)
    core = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if stated.get("add_space_prefix", scored):
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    core.normalizer, core.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return core


def _ids(stated: Mapping[str, Any]) -> dict[str, int]:
    """Without the made-up tokens that pad a file's vocabulary to the model's, which are no text."""
    typed = _typed(stated)
    while typed and typed[-1][1] == TokenType.UNUSED:
        typed.pop()
    return {text: token for token, (text, _) in enumerate(typed)}


def _listed_merges(stated: Mapping[str, Any]) -> Merges:
    return [(left, right) for left, right in (merge.split(" ") for merge in stated["merges"])]


def _merges_by_score(stated: Mapping[str, Any], ids: Mapping[str, int]) -> Merges:
    """Any two neighbours that spell a token may merge, and the token that scores best is first."""
    ranked = sorted(zip(stated["scores"], _typed(stated), strict=True), key=lambda each: -each[0])
    return [
        (text[:cut], text[cut:])
        for _, (text, kind) in ranked
        if kind == TokenType.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
