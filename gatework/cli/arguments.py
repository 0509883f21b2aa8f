"""The arguments that several commands take, and the text that they name."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="A Hugging Face Hub id, a folder or a GGUF file.")]
Revision = Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")]
Quantize = Annotated[
    str | None, typer.Option(help="A packed format, such as affine4, q8_0, q4_k or fp8.")
]
File = Annotated[
    Path | None, typer.Option("--file", "-f", help="A UTF-8 file with the text; - for stdin.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, for programs.")]

STDIN = Path("-")


def text_of(argument: str | None, file: Path | None) -> str:
    """The argument as it is; or a file's text, less the line ends that close it."""
    if argument is not None and file is not None:
        raise ValueError("the text is given twice: as an argument, and by --file. Pass one.")
    if argument is not None and argument != str(STDIN):
        name, text = "the argument", argument
    elif file in (None, STDIN):
        if file is None and argument is None and sys.stdin.isatty():
            raise ValueError("there is no text. Pass it as an argument, by --file or on stdin.")
        name, text = "standard input", _decoded(sys.stdin.buffer.read())
    else:
        assert file is not None
        name, text = str(file), _decoded(file.read_bytes())
    if not text:
        raise ValueError(f"{name} is empty; it needs some text.")
    return _checked(name, text)


def line_of(data: bytes) -> str:
    """Of standard input."""
    return _checked("standard input", _decoded(data))


def _checked(name: str, text: str) -> str:
    if re.search("[\0\udc80-\udcff]", text):
        raise ValueError(f"{name} is not UTF-8 text. Save it as UTF-8.")
    return text


def _decoded(data: bytes) -> str:
    text = data.decode("utf-8-sig", "surrogateescape")  # as Python decodes arguments
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
