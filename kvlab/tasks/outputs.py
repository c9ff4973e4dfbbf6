"""What a model's output says, once its reasoning and its template's tags are taken away."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvlab.data.messages import Message, convert_arguments
from kvlab.data.replies import Transcript
from kvlab.data.template import Template
from kvlab.errors import InputError
from kvlab.tasks.calls import NAME, TAG, Call, Syntax, Texts, learn_syntax

_THOUGHT, _ANSWER = "qzthought", "qzanswer"
_THINK = "<think>", "</think>"  # models write these under templates that never do
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOLS = [{"type": "function", "function": {"name": "a", "description": "a", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Said:
    text: str
    calls: list[Call] | None  # None if one is malformed


def last_reply(transcript: Transcript, index: int) -> tuple[str, str]:
    """The text before the model's writing in a conversation's last message, and that writing up to its first stop."""
    start, end = next((span for span in transcript.reply(index) if span[0] < span[1]), (0, 0))
    return transcript.text[:start], transcript.text[start:end]


class OutputReader:
    """Learns from sample replies how a template marks reasoning, answers and tool calls."""

    def __init__(self, template: Template | None) -> None:
        self._template = template
        prompt, thinking = self._written({"content": _ANSWER, "reasoning_content": _THOUGHT})
        self._plain = self._written({"content": _ANSWER})[1] or thinking
        opener, thought, rest = thinking.partition(_THOUGHT)
        between = rest.partition(_ANSWER)[0].strip()
        closer = tag[0] if (tag := TAG.match(between)) else between
        # A prompt that opens the reasoning ends with a tag, or else with a line of its own.
        opener = opener.strip() or re.findall(rf"(?:{TAG.pattern}|[^\n<>]*)\Z", prompt.rstrip())[0]
        self._reasoning = [(opener, closer), _THINK] if thought and opener and closer else [_THINK]
        lead, _, trail = self._plain.partition(_ANSWER)
        self._leads = [between.removeprefix(closer).strip() if thought else "", lead.strip()]
        stop = template.tokenizer.eos_token if template else None
        self._trails = tuple(filter(None, (trail.strip(), *TAG.findall(trail), stop)))

    def _written(self, reply: Message) -> tuple[str, str]:
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", **reply}]
        for tools in (None, _TOOLS) if self._template else ():
            with suppress(InputError):  # some templates need a list of tools
                return last_reply(Transcript(self._template, messages, tools), 1)  # type: ignore[arg-type]
        return "", ""

    @cached_property
    def syntax(self) -> Syntax | None:
        """None if the template writes no calls, or writes them in a way that is not understood."""

        def write(arguments: dict[str, Any]) -> str:
            function = {"name": NAME, "arguments": arguments}
            convert_arguments(function, bool(self._template and self._template.takes_text_arguments))
            call = {"id": "123456789", "type": "function", "function": function}
            return self._past_reasoning(self._written({"tool_calls": [call]})[1], False)

        return learn_syntax(write, self._plain)

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(tuple(opener for opener, _ in self._reasoning))

    def _past_reasoning(self, output: str, opened: bool) -> str:
        """Empty if the reasoning never ends."""
        for opener, closer in self._reasoning:
            if opened or output.lstrip().startswith(opener):
                return output.partition(closer)[2]
        return output.partition(_THINK[1])[2] if _THINK[1] in output and _THINK[0] not in output else output

    def answer(self, output: str, opened: bool = False) -> str:
        """`opened` says that the prompt has begun the reasoning."""
        text = self._past_reasoning(output, opened).strip()
        text = text.removeprefix(next((lead for lead in self._leads if lead and text.startswith(lead)), ""))
        while trail := next((trail for trail in self._trails if text.endswith(trail)), ""):
            text = text.removesuffix(trail).rstrip()
        return text.strip()

    def read(self, output: str, opened: bool = False, texts: Texts = ()) -> Said:
        try:
            calls = self.syntax(self._past_reasoning(output, opened), texts) if self.syntax else []
        except ValueError:
            calls = None
        return Said(self.answer(output, opened), calls)
