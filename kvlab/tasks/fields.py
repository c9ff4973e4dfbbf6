"""Telling the metadata on a line of a task file from fields that could hold part of its prompt."""

import re
from collections.abc import Container
from typing import Any

from kvlab.errors import require
from kvlab.tasks.matching import words

# These patterns are matched against a field's name in snake_case.
_METADATA = re.compile(
    r"_.*|(.*_)?(ids?|uuid|meta|metadata|tags)|notes?|comments?|explanation|rationale|solution|usage|stop|tool_choice"
)
_METADATA_IF_SHORT = re.compile(
    r"(.*_)?(idx|index|url|path|file|date|time|timestamp|at|by|name|type|tag|labels?|title|source|version|model)"
    r"|dataset|split|subset|category|categories|subject|topics?|domain|task|level|difficulty|language|license|author"
    r"|annotator|created|keywords"
)
_PROMPT = re.compile(
    r"(.*_)?(context|passage|paragraph|document|doc|article|story|text|content|table|evidence|fact|hint|background"
    r"|system|prompt|instruction|input|query|question|prefix|suffix|history|message|example|tool|function"
    r"|option|choice|candidate|ending|image|audio|video)s?(_?\d+|_[a-j])?|[a-h]|op[a-h]|(answer|ans|sol)(_?\d+|_[a-j])"
    r"|(context|prompt|image|audio|video)_(url|path|file)s?|chat_template.*"
)
_LONGEST_LABEL, _LONGEST_TITLE = 64, 200  # characters


def require_all_used(record: dict[str, Any], used: Container[str], where: str, fix: str) -> None:
    """Refuse a field that is not `used`, unless its name or its value shows that it is no part of the prompt."""
    for key, value in record.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()
        if key not in used and value not in (None, "", [], {}) and not _METADATA.fullmatch(name):
            is_title = _METADATA_IF_SHORT.fullmatch(name) and len(str(value)) <= _LONGEST_TITLE
            require(
                not _PROMPT.fullmatch(name) and (is_title or _is_label(value)),
                f"{where}: the field '{key}' could hold part of the prompt, and the model would not see it. {fix} "
                "If it is metadata, move it under 'metadata'.",
            )


def _is_label(value: Any) -> bool:
    """Whether `value` is too little to be a text or a list of options: a number, a flag, a word or an id."""
    if isinstance(value, str):
        one_word = len(value.split()) <= 1 if value.isascii() else len(words(value)) <= 1
        return len(value) <= _LONGEST_LABEL and one_word
    if isinstance(value, list | dict):
        items = list(value.values() if isinstance(value, dict) else value)
        figures = isinstance(value, dict) and not any(isinstance(item, str | list | dict) for item in items)
        return figures or (len(items) <= 1 and all(map(_is_label, items)))
    return True
