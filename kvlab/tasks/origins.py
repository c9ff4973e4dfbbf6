"""Which lines of a task file repeat one context. Intervals take contexts to be independent, so those count as one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from kvlab.data.messages import Message, function_of
from kvlab.tasks.cases import origin_of

# Questions have a document in common if they share so many characters, and that is so much of each.
_SHORTEST_DOCUMENT, _DOCUMENT_SHARE = 200, 0.75


def conversation_origins(logs: Mapping[str, tuple[list[Message], Any, Sequence[int]]]) -> dict[str, str]:
    """Takes each line's messages, tools and replayed turns, and gives each line's origin.

    A log of requests has a conversation once for each of its turns, and all those have one origin.
    """
    by_prompt: dict[str, str] = {}
    origins = {}
    for where, (messages, tools, turns) in sorted(logs.items(), key=lambda item: -item[1][2][-1]):
        prompts = [origin_of(json.dumps(tools, sort_keys=True))]  # a key for each number of messages
        for message in messages[: turns[-1]]:
            calls = [(call["name"], call["arguments"]) for call in map(function_of, message.get("tool_calls", ()))]
            prompts.append(origin_of(prompts[-1], message["role"], message["content"], json.dumps(calls)))
        origins[where] = by_prompt.get(prompts[-1], prompts[-1])
        for turn in turns:
            by_prompt.setdefault(prompts[turn], origins[where])
    return origins


def merge_origins(questions: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Takes questions with their origins, and maps the origins of those that begin or end with one document to one."""
    texts = [(" ".join(question.split()).casefold(), origin) for question, origin in questions]
    groups = {origin: [origin] for _, origin in texts}
    for step in (1, -1):
        for (first, ours), (second, theirs) in pairwise(sorted((text[::step], origin) for text, origin in texts)):
            size = max(_SHORTEST_DOCUMENT, int(_DOCUMENT_SHARE * max(len(first), len(second))))
            if len(first) >= size and first[:size] == second[:size] and groups[ours] is not groups[theirs]:
                smaller, larger = sorted((groups[ours], groups[theirs]), key=len)
                larger += smaller
                groups |= dict.fromkeys(smaller, larger)
    return {origin: group[0] for origin, group in groups.items()}
