"""Laying out text for a terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

WIDTH = 120


def table_text(rows: Iterable[Sequence[object]], align: str = "", markdown: bool = False) -> str:
    """Rows under the first as headings. `align` has a letter a column: `l`eft, `r`ight, or `w` for left and wrapped."""
    table = Table(box=box.MARKDOWN if markdown else None, padding=(0, 1, 0, markdown), pad_edge=markdown)
    headings, *body = ([Text(printable(str(cell))) for cell in row] for row in rows)
    for number, (heading, way) in enumerate(zip(headings, align.ljust(len(headings), "w"), strict=False)):
        for row in (headings, *body) if number and way != "w" else ():
            row[number].pad_left(1)
        table.add_column(heading, justify="right" if way == "r" else "left", no_wrap=way != "w", overflow="fold")
    for row in body:
        table.add_row(*row)
    return _render(table, 2 * WIDTH if markdown else WIDTH).strip("\n")


def wrapped(text: str, width: int = WIDTH) -> list[str]:
    return _render(Text(printable(text)), width).splitlines()


def printable(text: str) -> str:
    """`text` without the control codes that would drive the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _render(item: RenderableType, width: int) -> str:
    console = Console(width=width, height=1, force_jupyter=False, legacy_windows=False)
    return "\n".join("".join(piece.text for piece in line).rstrip() for line in console.render_lines(item))
