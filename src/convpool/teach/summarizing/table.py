"""What `summary` returns, as text and as HTML."""

from dataclasses import dataclass
from html import escape

from convpool.printing import printable
from convpool.teach.summarizing.misfits import times

_HEADINGS = "layer", "type", "output", "parameters", "multiply-adds", "receptive field"
_LEFT_ALIGNED = 3


@dataclass(frozen=True)
class LayerRow:
    """One call of a module, or of a function inside the module `name`."""

    name: str
    kind: str
    output_shape: tuple[int, ...]
    parameters: int  # those that no earlier row has counted
    multiply_adds: int  # for the whole batch
    receptive_field: tuple[int, ...] | None
    is_shared: bool = False

    def cells(self) -> tuple[str, ...]:
        parameters = f"{self.parameters:,}" if self.parameters else "shared" * self.is_shared
        work = f"{self.multiply_adds:,}" if self.multiply_adds else ""
        field = times(self.receptive_field or "?")
        return self.name, self.kind, times(self.output_shape), parameters, work, field


@dataclass(frozen=True, repr=False)
class Summary:
    """The layers in the order that they ran. If one failed, `error` says why."""

    model: str
    input_shapes: tuple[tuple[int, ...], ...]
    layers: tuple[LayerRow, ...]
    parameters: int
    trainable_parameters: int
    error: str | None
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    def __repr__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if column < _LEFT_ALIGNED else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        rule = "─" * len(lines[0])
        lines.insert(len(self.layers) + 1, rule)
        lines.insert(1, rule)
        return printable("\n".join([self._title(), *lines, *self._remarks()]))

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            sides = ["left"] * _LEFT_ALIGNED + ["right"] * len(cells)
            return "".join(
                f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=False)
            )

        rows = enumerate(self._rows())
        lines = [row(cells, "td" if 0 < i <= len(self.layers) else "th") for i, cells in rows]
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self._remarks())
        return f"<p><b>{escape(self._title())}</b></p><table>{body}</table>{remarks}"

    def _title(self) -> str:
        return f"{self.model} on {' and '.join(map(times, self.input_shapes))}"

    def _rows(self) -> list[tuple[str, ...]]:
        rows = [_HEADINGS, *(layer.cells() for layer in self.layers)]
        if self.ok:
            rows.append(("total", "", "", f"{self.parameters:,}", f"{self.multiply_adds:,}", ""))
        has_fields = any(layer.receptive_field for layer in self.layers)
        return rows if has_fields else [row[:-1] for row in rows]

    def _remarks(self) -> list[str]:
        frozen = self.parameters - self.trainable_parameters
        remarks = [self.error, frozen and f"{frozen:,} of the parameters are frozen.", *self.notes]
        return [remark for remark in remarks if remark]
