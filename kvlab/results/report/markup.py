"""HTML from the templates beside this file. Everything that goes in is escaped."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from kvlab.results.ranking import MEASURES
from kvlab.results.report import cells


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(cells=cells, MEASURES=MEASURES)
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
