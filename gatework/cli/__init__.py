"""The `gatework` command."""

import typer

from gatework.cli.chat import chat
from gatework.cli.check import check
from gatework.cli.compare import compare
from gatework.cli.convert import convert
from gatework.cli.generate import generate
from gatework.cli.info import info
from gatework.cli.output import plainly

__all__ = ["app"]

app = typer.Typer(
    help="Runs hybrid language models in JAX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in generate, chat, convert, compare, info, check:
    app.command()(plainly(command))
