"""How the lab's results print, plot and turn into plain data."""

import abc
import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gatework.formats import Scaled
from gatework.formats.vocabulary import is_function, name_of
from gatework.tables import aligned, as_html

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ROWS, _FIRST_ROWS = 48, 12


class Table:
    """Named columns of one length.

    `table.kl` and `table["kl"]` are a NumPy column. An int gives a row, as a named tuple. A slice,
    a mask or an array of indices gives a table.
    """

    def __init__(self, **columns: Any) -> None:
        self.columns = {name: np.asarray(column) for name, column in columns.items()}

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "Table":
        return cls(**{name: [row[name] for row in rows] for name in rows[0]})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getattr__(self, name: str) -> np.ndarray:
        columns = vars(self).get("columns", {})
        if name not in columns:
            raise AttributeError(f"This table has no column {name!r}, only {', '.join(columns)}.")
        return columns[name]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.columns[index]
        if isinstance(index, int | np.integer):
            return next(iter(self[[index]]))
        return Table(**{name: column[index] for name, column in self.columns.items()})

    def __iter__(self) -> Iterator[Any]:
        row = collections.namedtuple("Row", self.columns)  # type: ignore[misc]
        return map(row, *(column.tolist() for column in self.columns.values()))

    def to_dict(self) -> dict[str, list[Any]]:
        return {name: list(map(_plain, column.tolist())) for name, column in self.columns.items()}

    def _cells(self) -> tuple[list[list[str]], str]:
        """The rows to show, and a note of those left out."""
        shown = self if len(self) <= _MOST_ROWS else self[:_FIRST_ROWS]
        note = f"... and {len(self) - len(shown)} more rows" if len(shown) < len(self) else ""
        return [list(map(_text, row)) for row in shown], note

    def __repr__(self) -> str:
        rows, note = self._cells()
        return "\n".join([aligned([list(self.columns), *rows]), note]).rstrip()

    def _repr_html_(self) -> str:
        rows, note = self._cells()
        return as_html(rows, list(self.columns)) + (note and f"<p>{note}</p>")


class Report(abc.ABC):
    """A dataclass of figures and tables. It prints as a table, in a terminal and in Jupyter."""

    @abc.abstractmethod
    def plot(self) -> "Figure":
        """A Matplotlib figure. Jupyter shows it as a cell's result; elsewhere, use `savefig`."""

    def to_dict(self) -> dict[str, Any]:
        """Everything, ready for JSON: a list for each column, and None for NaN and infinity."""
        values = {field.name: getattr(self, field.name) for field in self._fields()}
        return {name: _plain(value) for name, value in values.items()}

    def _fields(self: Any) -> tuple[dataclasses.Field, ...]:
        return dataclasses.fields(self)

    def _shown(self) -> tuple[list[list[str]], list[Table]]:
        values = {field.name: getattr(self, field.name) for field in self._fields() if field.repr}
        figures = [[name, _text(v)] for name, v in values.items() if not isinstance(v, Table)]
        return figures, [value for value in values.values() if isinstance(value, Table)]

    def __repr__(self) -> str:
        figures, tables = self._shown()
        return "\n\n".join(["\n".join([type(self).__name__, aligned(figures)]), *map(repr, tables)])

    def _repr_html_(self) -> str:
        figures, tables = self._shown()
        parts = [as_html(figures), *(table._repr_html_() for table in tables)]
        return f"<p><strong>{type(self).__name__}</strong></p>{''.join(parts)}"


def _plain(value: Any) -> Any:
    if isinstance(value, Table):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, Scaled) or is_function(value):
        return name_of(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else name_of(value) if is_function(value) else str(value)


def panels(rows: int, columns: int, **options: Any) -> tuple["Figure", list["Axes"]]:
    from matplotlib import pyplot

    options.setdefault("figsize", (5.5 * columns if columns > 1 else 8, 3.6 * rows))
    figure, axes = pyplot.subplots(rows, columns, squeeze=False, layout="constrained", **options)
    pyplot.close(figure)  # or Jupyter would show it twice: as open, and as the cell's result
    for panel in axes.flat:
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, list(axes.flat)


def logarithmic(panel: "Axes", *columns: np.ndarray) -> None:
    """Gives the y axis a log scale for these values, with a place for zero if any is zero."""
    values = np.concatenate(columns)
    positive = values[np.isfinite(values) & (values > 0)]
    if positive.size and (values == 0).any():
        least = 10 ** np.floor(np.log10(max(positive.min(), 1e-8 * positive.max())))
        panel.set_yscale("symlog", linthresh=least, linscale=0.5)
        panel.set_ylim(-0.2 * least, 2 * positive.max())
    elif positive.size:
        panel.set_yscale("log")
