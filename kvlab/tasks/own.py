"""The user's own questions and conversations as tokens, each with its judge."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from kvlab.data.messages import Message, convert_arguments, function_of
from kvlab.data.replies import Transcript
from kvlab.data.template import Template
from kvlab.data.tokenizer import decode, encode
from kvlab.errors import InputError, explained, require
from kvlab.numerics.sequences import shared_length
from kvlab.tasks.calls import Call
from kvlab.tasks.cases import Ask, Case
from kvlab.tasks.files import Conversation, Document
from kvlab.tasks.framing import SPARE, Framing
from kvlab.tasks.judges import AnswerJudge, TurnJudge, json_value, same_calls, word_overlap
from kvlab.tasks.loops import loops
from kvlab.tasks.outputs import OutputReader, Said, last_reply
from kvlab.tasks.task import Question

_TAIL = 32  # characters of a prompt that decide how its reply is tokenized
_SHORT = re.compile("[0-9]|[A-Za-z]{1,2}")  # answers that many wrong outputs contain
_OTHER_MODEL = "Use a model whose template can write them, or remove the line."


class OwnCases:
    """`limit` is the model's context in tokens."""

    def __init__(self, framing: Framing, limit: int | None) -> None:
        self._framing, self._limit, self._reader = framing, limit, OutputReader(framing.template)
        self._dropped: dict[str, str] = {}  # what the template drops, and where it first does
        self._short: list[str] = []  # the lines with such an answer

    def case(self, entry: Document | Conversation) -> Case:
        return self._questions(entry) if isinstance(entry, Document) else self._replay(entry)

    def remarks(self) -> list[str]:
        found = [f"The model's chat template drops {what}, first in {where}." for what, where in self._dropped.items()]
        if self._short:
            found.append(
                f"{len(self._short)} question(s), first {self._short[0]}, have an answer so short that a wrong output "
                "may contain it, as '42' does '4' and 'know' does 'no'. That hides lost answers. Ask for a longer "
                "one, or for a JSON object."
            )
        return found

    def _new_tokens(self, prompt: int, expected: int, where: str) -> int:
        reply = self._framing.new_tokens or 2 * expected + SPARE
        require(
            self._limit is None or prompt + reply <= self._limit,
            f"{where}: a prompt of {prompt} tokens and a reply of up to {reply} pass the model's context of "
            f"{self._limit}. Shorten or remove it{', or set tasks.new_tokens lower' * (prompt < (self._limit or 0))}.",
        )
        return reply

    def _questions(self, document: Document) -> Case:
        shown = [[_shown(answer) for answer in line.answers] for line in document.lines]
        questions = [Question(line.question, answers) for line, answers in zip(document.lines, shown, strict=True)]
        with explained(f"{document.lines[0].where}: "):
            context, rests = self._framing.split(document.context, questions)
        asks = []
        for line, question, ids in zip(document.lines, questions, rests, strict=True):
            drafts = [self._framing.draft(question, answer) for answer in question.answers]
            limit = self._new_tokens(len(context) + len(ids), max(map(len, drafts)), line.where)
            if any(map(_SHORT.fullmatch, question.answers)):
                self._short.append(line.where)
            judge = AnswerJudge(line.answers, self._reader.answer)
            asks.append(Ask(line.question, " | ".join(question.answers), ids, drafts[0][:limit], limit, judge, True))
        return _case("questions", context, asks)

    def _replay(self, conversation: Conversation) -> Case:
        template = self._framing.template
        if template is None:
            raise InputError(
                f"{conversation.where} is a conversation, which needs a chat template. "
                "Use an instruction-tuned model, without tasks.chat_template=false."
            )
        messages, tools = template.encoder.escape(deepcopy([conversation.messages, conversation.tools]))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            convert_arguments(function_of(call), template.takes_text_arguments)
        asks = [self._turn(conversation, template, messages[: index + 1], tools) for index in conversation.turns]
        size = shared_length(*(ask.ids[:-1] for ask in asks))
        return _case("conversations", asks[0].ids[:size], [replace(ask, ids=ask.ids[size:]) for ask in asks])

    def _turn(self, conversation: Conversation, template: Template, upto: list[Message], tools: object) -> Ask:
        """The last message of `upto`, with its whole prompt as `ids`."""
        index, reader, tokenizer = len(upto) - 1, self._reader, template.tokenizer
        where, message = f"{conversation.where}, message {index + 1}", conversation.messages[index]
        reasoning = message.get("reasoning_content", "")
        thinks = bool(reasoning) or "</think>" in message["content"]
        with explained(f"{where}: "):
            transcript = Transcript(template, upto, tools)
            self._check_dropped(transcript, conversation.where)
            before, written = last_reply(transcript, index)
            prompt = template.prompt(upto[:-1], tools, thinks)
            if not thinks and reader.opens_reasoning(prompt):  # the template has no switch for it
                prompt = before
            tail, whole = (template.encoder.ids(prompt[-_TAIL:] + more) for more in ("", written))
            draft = tuple(whole[shared_length(tail, whole) :])
            calls = [Call(f["name"], f["arguments"]) for f in map(function_of, message.get("tool_calls", ()))]
            texts = {(name, key) for name, given in calls for key, value in given.items() if isinstance(value, str)}
            logged = reader.read(
                decode(tokenizer, template.encoder.ids(written)), reader.opens_reasoning(before), texts
            )
            self._check_read_back(logged, Said(message["content"].strip(), calls))
        ids, content = tuple(template.encoder.ids(prompt)), encode(tokenizer, message["content"])
        limit = self._new_tokens(len(ids), max(len(draft), len(content) + len(encode(tokenizer, reasoning))), where)
        read = partial(reader.read, opened=reader.opens_reasoning(prompt), texts=texts)
        answer = _shown([call._asdict() for call in logged.calls]) if logged.calls else logged.text
        has_tools = bool(tools or logged.calls) or any("tool_calls" in each for each in conversation.messages)
        judge = TurnJudge(logged, read, has_tools and reader.syntax is not None, loops(content))
        return Ask(conversation.messages[index - 1]["content"], answer, ids, draft[:limit], limit, judge, False)

    def _check_dropped(self, transcript: Transcript, where: str) -> None:
        for what in transcript.dropped():
            require("tool calls" not in what, f"the model's chat template drops {what}. {_OTHER_MODEL}")
            self._dropped.setdefault(what, where)

    def _check_read_back(self, read: Said, logged: Said) -> None:
        """A reply that cannot be read as the template writes it would score 0 whatever the model did."""
        require(
            self._reader.syntax or not logged.calls,
            f"kvlab cannot find a tool's name and arguments in the calls of this chat template. {_OTHER_MODEL}",
        )
        if logged.calls:
            intact = bool(same_calls(read, logged)[1])
        else:
            text = self._reader.answer(logged.text)
            same = json_value(text, fenced=True) == json_value(read.text, fenced=True)
            intact = read.calls is not None and bool(text) and same and word_overlap(read.text, text) == 1
        require(
            intact,
            f"the logged {'tool_calls' if logged.calls else 'content'} cannot be read back from what the chat template "
            f"makes of it, {read.text[:200]!r}, so no output could match. Remove the line, or use another model.",
        )


def _shown(answer: object) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def _case(task: str, context: tuple[int, ...], asks: Sequence[Ask]) -> Case:
    return Case(task, len(context) + max(len(ask.ids) for ask in asks), context, tuple(asks))
