"""Describes the public surface. `python tests/surface.py` prints that of the installed release."""

import dataclasses
import importlib
import inspect
import json

import typer

PACKAGES = "", "checkpoints", "cli", "formats", "generation", "graphs", "layers", "models", "ops"


def parameters(function):
    """As text: "*" marks a keyword, "/" a position alone, and "=" a default."""
    marks = {
        "KEYWORD_ONLY": "*",
        "POSITIONAL_ONLY": "/",
        "VAR_POSITIONAL": "...",
        "VAR_KEYWORD": "**",
    }
    return [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def members(path, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("gatework")]
    names = {name for base in own for name in vars(base) if name[0] != "_" or name == "__call__"}
    names |= {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name in sorted(names):
        member = getattr(kind, name, None)
        bound = not isinstance(inspect.getattr_static(kind, name, None), staticmethod)
        yield f"{path}.{name}", parameters(member)[bound:] if inspect.isfunction(member) else []


def surface():
    found = {}
    for package in *PACKAGES, "precision":
        module = importlib.import_module(f"gatework.{package}".rstrip("."))
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            callable_ = callable(value) and not isinstance(value, typer.Typer)
            found[path] = parameters(value) if callable_ else []
            found |= dict(members(path, value)) if inspect.isclass(value) else {}
    app = typer.main.get_command(importlib.import_module("gatework.cli").app)
    for name, command in app.commands.items():
        found[f"gatework {name}"] = [
            ("*" if flag[0] == "-" else "") + flag + ("" if p.required else f"={p.default!r}")
            for p in command.params
            for flag in p.opts
        ]
    return found


if __name__ == "__main__":
    lines = (f"  {json.dumps(path)}: {json.dumps(entry)}" for path, entry in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
