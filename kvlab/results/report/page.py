"""A page of paragraphs, lists and tables, as text and as Markdown. templates/page.html gives it as HTML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvlab.results.report.layout import WIDTH, printable, table_text, wrapped

# An underscore inside a word, as in q8_0, starts no emphasis.
_MARKUP = re.compile(r"[\\`*<|&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Column:
    """A terminal shows the two halves of `heading` one above the other. `align` is as in `table_text`."""

    heading: tuple[str, str]
    cells: Sequence[str]
    align: str = "r"


@dataclass(frozen=True)
class Block:
    """A paragraph, then any list of `items`, then any table of `columns`."""

    text: str = ""
    items: Sequence[str] = ()
    columns: Sequence[Column] = ()

    @property
    def headings(self) -> list[str]:
        return [" ".join(column.heading).strip() for column in self.columns]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    @property
    def align(self) -> str:
        return "".join(column.align for column in self.columns)


@dataclass(frozen=True)
class Page:
    title: str
    blocks: Sequence[Block]

    def text(self) -> str:
        return "\n\n".join("\n".join(lines) for lines in (wrapped(self.title), *map(_lines, self.blocks)))

    def markdown(self, level: int = 1) -> str:
        parts = [f"{'#' * level} {_escaped(self.title)}"]
        for block in self.blocks:
            parts += [_escaped(block.text), "\n".join(f"- {_escaped(item)}" for item in block.items)]
            if block.columns:
                rule = ["---:" if way == "r" else "---" for way in block.align]
                rows = (block.headings, rule, *block.rows)
                parts.append("\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows))
        return "\n\n".join(filter(None, parts)) + "\n"


def _lines(block: Block) -> list[str]:
    lines = wrapped(block.text) if block.text else []
    lines += ["  " + "\n    ".join(wrapped(item, WIDTH - 4)) for item in block.items]
    if block.columns:
        headings = filter(any, zip(*(column.heading for column in block.columns), strict=True))
        lines.append(table_text([*headings, *block.rows], block.align))
    return lines


def _escaped(text: str) -> str:
    """`text` on one line, as Markdown that shows it letter for letter."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))
