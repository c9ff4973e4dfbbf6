"""A model's chat template, and the habits that small sample conversations show it to have."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any

from kvlab.data.messages import REASONING, Message
from kvlab.data.tokenizer import ChatEncoder, Tokenizer
from kvlab.errors import InputError, require

_STAND_IN = "\ue000"  # a private-use character: no template writes it
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": _STAND_IN}
_ARGUMENTS = {"city": "Oslo"}
_THINKING = "enable_thinking", "thinking"  # the names under which templates take the switch
_DIRECT = dict.fromkeys(_THINKING, False)
# Some templates write today's date. With the real one, jobs of different days could be neither compared nor resumed.
# transformers passes a template only plain data, so each such call is replaced in the template's text.
_NOW, _TODAY = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)"""), date(2027, 1, 1)


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        require(
            tokenizer.chat_template, "This model has no chat template. Use its instruction-tuned version, or data=file."
        )
        self.tokenizer, self.encoder = tokenizer, ChatEncoder(tokenizer)
        spellings = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self.added = tuple(spellings)
        self.next_added = re.compile(rf"\s*(?:{'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def render(self, messages: Sequence[Message], tools: Any = None, **options: Any) -> str:
        named = [m | dict.fromkeys(REASONING, m["reasoning_content"]) if REASONING[0] in m else m for m in messages]
        try:
            source = self.tokenizer.get_chat_template(tools=tools)
            options["chat_template"] = _NOW.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), source)
            return self.tokenizer.apply_chat_template(named, tools=tools, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the model's chat template refuses it ({error}). Mend or remove it.") from None

    def prompts(self, messages: Sequence[Message], tools: Any) -> list[str]:
        """What the model is given to answer `messages`: by default, and then with thinking off and on."""
        if not (messages and self._writes_prompt):
            return [self.render([*messages, _REPLY], tools).rpartition(_STAND_IN)[0]]
        return [self.render(messages, tools, add_generation_prompt=True, **mode) for mode in self._modes]

    def prompt(self, messages: Sequence[Message], tools: Any, thinking: bool) -> str:
        """What the model is given to answer `messages`, with thinking on or off where the template has a switch."""
        if not self._writes_prompt:
            return self.prompts(messages, tools)[0]
        return self.render(messages, tools, add_generation_prompt=True, **dict.fromkeys(_THINKING, thinking))

    def until_answer(self, turn: str, cue: str) -> str:
        """A user's `turn`, and the reply as far as `cue`. Any reasoning is closed, so that the answer comes next."""
        asked = [{**_USER, "content": turn}]
        logged = self._sample([*asked, _REPLY], **_DIRECT).rpartition(_STAND_IN)[0]
        require(logged, "The model's chat template drops the assistant's replies. Set tasks.chat_template=false.")
        prompt = self._sample(asked, add_generation_prompt=True, **_DIRECT) if self._writes_prompt else logged
        # A logged reply may go on from the prompt with a channel's name, or lack the reasoning that the prompt opens.
        goes_on = logged.startswith(prompt) and (cue or logged[len(prompt) :].strip())
        return (logged if goes_on or prompt.rstrip().endswith("<think>") else prompt) + cue

    def within_turn(self, start: str) -> str:
        """The prompt as far as `start`, with which the user's turn begins."""
        return self._sample([{**_USER, "content": start + _STAND_IN}], **_DIRECT).rpartition(_STAND_IN)[0]

    def _sample(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return self.render(messages, **options)
        except InputError:  # some templates need a list of tools, or each reply's reasoning
            thought = [m | {REASONING[0]: "a"} if m["role"] == "assistant" else m for m in messages]
            return self.render(thought, [], **options)

    @cached_property
    def _writes_prompt(self) -> bool:
        return self._sample([_USER]) != self._sample([_USER], add_generation_prompt=True)

    @cached_property
    def _modes(self) -> list[dict[str, bool]]:
        """The settings of thinking (default, off, on), less any that gives the same prompt as an earlier one."""
        modes = [{}, *(dict.fromkeys(_THINKING, on) for on in (False, True))]
        by_prompt: dict[str, dict[str, bool]] = {}
        for mode in modes:
            by_prompt.setdefault(self._sample([_USER], add_generation_prompt=True, **mode), mode)
        return list(by_prompt.values())

    def _after_reply(self, *more: Message) -> str:
        return self._sample([_USER, _REPLY, *more]).rpartition(_STAND_IN)[2]

    @cached_property
    def closer(self) -> str:
        """What ends a reply whether or not another turn follows; empty if nothing does."""
        last = self._after_reply()
        return last[: agreement(last, self._after_reply(_USER))].rstrip()

    @cached_property
    def leaves_open(self) -> bool:
        """Whether a reply ends only with the next turn's first token, as GLM's does."""
        return not self._after_reply().strip()

    def _called(self, arguments: object) -> str:
        """A conversation with one tool call; empty if the template refuses it."""
        function = {"name": _STAND_IN, "arguments": arguments}
        call = {"id": "123456789", "type": "function", "function": function, **function}
        with suppress(InputError):
            return self._sample([_USER, {"role": "assistant", "content": "", "tool_calls": [call]}])
        return ""

    @cached_property
    def takes_text_arguments(self) -> bool:
        """Whether a call's arguments must be JSON text, because an object would fail or be printed as Python's."""
        called = self._called(_ARGUMENTS)
        return str(_ARGUMENTS) in called if called else bool(self._called("{}"))

    @cached_property
    def omits_call_names(self) -> bool:
        """Whether a call is written, but as its arguments alone."""
        called = self._called(_ARGUMENTS) or self._called(json.dumps(_ARGUMENTS))
        return _ARGUMENTS["city"] in called and _STAND_IN not in called


def agreement(probe: str, text: str) -> int:
    """The length of the beginning that both share. Two tags that merely start alike share nothing."""
    differing = (place for place, (a, b) in enumerate(zip(probe, text, strict=False)) if a != b)
    shared = text[: next(differing, len(probe))]
    if len(shared) < len(probe) and (tag := re.search(r"[<\[][^<>\[\]\s]*\Z", shared)):
        return tag.start()
    return len(shared)
