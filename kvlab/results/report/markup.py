"""HTML from the templates beside this file. Everything that goes in is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvlab.results.report import cells
from kvlab.results.report.card import card_page
from kvlab.results.report.plan import plan_sections
from kvlab.results.report.verdict import verdict

_ENVIRONMENT = Environment(
    loader=PackageLoader("kvlab.results.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(card_page=card_page, cells=cells, plan_sections=plan_sections, verdict=verdict)


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(**values)
