"""Turns a prompt into ids."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

type Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_PART_TYPES = "text", "input_", "output_text", "image", "audio", "video"


def is_one_prompt(prompt: object) -> bool:
    if isinstance(prompt, Mapping | str) or not isinstance(prompt, Iterable):
        return True
    return _is_chat(prompt) or _is_ids(prompt)


def require_tokenizer(op: str, tokenizer: Any, arguments: str) -> None:
    """Or None. `arguments` are those that follow it in the call."""
    if tokenizer is not None and not hasattr(tokenizer, "eos_token_id"):
        raise TypeError(
            f"{op}: tokenizer is a {type(tokenizer).__name__}, not a transformers one. "
            f"Call {op}(model, tokenizer, {arguments})."
        )


def encode(op: str, tokenizer: Any, prompt: Any, chat_options: Mapping[str, Any]) -> list[int]:
    if _is_ids(prompt):
        return np.asarray(prompt).tolist()
    if tokenizer is None:
        raise ValueError(f"{op}: tokenizer is None. Pass one, or a prompt that is a list of ids.")
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt)
        doubled = ids[:2] == [tokenizer.bos_token_id] * 2 and prompt.startswith(tokenizer.bos_token)
        added = doubled and ids != tokenizer.encode(prompt, add_special_tokens=False)
        return ids[1:] if added else ids
    if not _is_chat(prompt) or not all("role" in message for message in prompt):
        raise TypeError(
            f"{op}: a prompt is a string, a list of {{'role': ..., 'content': ...}} messages or a "
            f"list of ids, and not empty; this is {prompt!r:.60}."
        )
    text = rendered(op, tokenizer, [_with_text(op, message) for message in prompt], chat_options)
    return tokenizer.encode(text, add_special_tokens=False)  # the template writes them itself


def encode_pair(
    op: str, tokenizer: Any, context: Any, continuation: Any, chat_options: Mapping[str, Any]
) -> tuple[list[int], list[int]]:
    """Two strings are cut into ids as lm-evaluation-harness cuts them, so that scores compare."""
    if not (isinstance(continuation, str) or _is_ids(continuation)):
        raise TypeError(
            f"{op}: a continuation is a string or a list of ids, and not empty; this is "
            f"{continuation!r:.60}."
        )
    if isinstance(context, str) and isinstance(continuation, str):
        # A space belongs to the word after it, so the context gives up those that it ends in.
        whole, context = context + continuation, context.rstrip()
        if context:
            own = encode(op, tokenizer, context, {})
            return own, encode(op, tokenizer, whole, {})[len(own) :]
        continuation = whole
    if not isinstance(continuation, str):
        ids = np.asarray(continuation).tolist()
    elif tokenizer is None:
        raise ValueError(f"{op}: tokenizer is None. Pass one, or continuations that are ids.")
    else:
        ids = tokenizer.encode(continuation, add_special_tokens=False)
    if not isinstance(context, str) or context:
        return encode(op, tokenizer, context, chat_options), ids
    return [first := opening_token(op, tokenizer)], ids[ids[:1] == [first] :]


def opening_token(op: str, tokenizer: Any) -> int:
    """What a text's first token is predicted from."""
    tokens = (getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id"))
    if (token := next((token for token in tokens if token is not None), None)) is None:
        raise ValueError(f"{op}: an empty context needs a tokenizer with a BOS or an EOS token.")
    return token


def _is_ids(prompt: Any) -> bool:
    if hasattr(prompt, "dtype"):
        return prompt.ndim == 1 and prompt.dtype.kind in "iu"
    listed = isinstance(prompt, list | tuple | range) and len(prompt) > 0
    return listed and all(issubclass(kind, numbers.Integral) for kind in set(map(type, prompt)))


def _is_chat(prompt: object) -> bool:
    messages = prompt if isinstance(prompt, list | tuple) else ()
    return bool(messages) and all(isinstance(message, Mapping) for message in messages)


def _with_text(op: str, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Joins a content of parts. Many templates take only a string, and some would print a list."""
    content = message.get("content")
    parts = [content] if isinstance(content, Mapping) else content
    if not isinstance(parts, list | tuple):
        return message
    kinds = [str(part.get("type")) if isinstance(part, Mapping) else "" for part in parts]
    if message["role"] == "tool" and not any(kind.startswith(_PART_TYPES) for kind in kinds):
        return message  # a tool's result, which the template lays out
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, kind, text in zip(parts, kinds, texts, strict=True):
        if not isinstance(text, str):
            raise ValueError(
                f"{op}: a message has a part of type {kind or type(part).__name__!r} with no "
                f"text ({part!r:.60}). gatework runs text only; leave the part out."
            )
    return {**message, "content": "".join(texts)}


def rendered(
    op: str, tokenizer: Any, chat: Sequence[Mapping[str, Any]], chat_options: Mapping[str, Any]
) -> str:
    if not (tokenizer.chat_template or chat_options.get("chat_template")):
        raise ValueError(f"{op}: the tokenizer has no chat template; pass a string (or --raw).")
    template = tokenizer.get_chat_template(*map(chat_options.get, ("chat_template", "tools")))
    file = getattr(tokenizer, "template_files", {}).get(str(template))  # from `load`
    name = f"{op}: the chat template{f' in {file}' if file else ''}"
    answers = not chat_options.get("continue_final_message")
    options = {"add_generation_prompt": answers, **chat_options, "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(chat, **options)
    except Exception as error:  # a template is a program, and may raise anything
        if line := getattr(error, "lineno", None):
            fault = f"is damaged or cut short (line {line}: {error})"
        else:
            fault = f"does not take this chat ({type(error).__name__}: {error})"
        raise ValueError(f"{name} {fault}. A string (or --raw) needs no template.") from error
    if not text:
        raise ValueError(f"{name} gives no text for this chat. Pass a string (or --raw).")
    return text
