"""Rows of text and progress bars, laid out for a terminal and for Jupyter."""

import html
from collections.abc import Iterable, Sequence

from tqdm.auto import tqdm


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    head = f"<thead>{line('th', header)}</thead>" if header else ""
    return f"<table>{head}<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"


def progress[T](steps: Iterable[T], doing: str, unit: str) -> Iterable[T]:
    """On stderr, once a second has passed."""
    return tqdm(steps, desc=doing, unit=f" {unit}", leave=False, delay=1)
