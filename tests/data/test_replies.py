import json
import random
import re

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvlab.data.chat import ChatReader
from kvlab.data.sources import Data, load_corpus
from kvlab.data.template import Template
from kvlab.data.tokenizer import _BREAK, ChatEncoder, encode
from tests.data.samples import bpe, prose, write_jsonl
from tests.data.templates import SPECIAL, TAKE_TEXT, TEMPLATES, bytewise

WORDS = ["yes", "é🙂", " ", "\n", "<b>", "<", "[1", '"q"', "assistant", "/help", "final:", "7", "\\"]


def conversation(rng, turns):
    """The same messages twice: as a server might log them, and as a template expects them."""

    def text(least=0):
        return "w" * least + "".join(rng.choices(WORDS, k=rng.choice([0, 1, 3, 6])))

    def add(role, content, **fields):
        parts = [{"type": "text", "text": part} for part in (content[:2], content[2:])]
        blank = content or (None if role in ("assistant", "tool") else "")
        noisy = {"role": role, "content": rng.choice([blank, parts]), "tool_calls": rng.choice([None, []])}
        if "reasoning_content" in fields:
            noisy[rng.choice(["reasoning_content", "reasoning", "thinking"])] = fields["reasoning_content"]
            fields["thinking"] = fields["reasoning_content"]
        if "tool_calls" in fields:
            noisy["tool_calls"] = with_arguments(fields, rng.choice([dict, as_json]))["tool_calls"]
        logged.append(noisy)
        clean.append({"role": role, "content": content, **fields})

    logged, clean = [], []
    if rng.random() < 0.5:
        add("system", text())
    for _ in range(turns):
        add("user", text())
        for _ in range(rng.choice([0, 0, 1, 2])):
            calls = [{"function": {"name": f"f{n}", "arguments": {"x": text()}}} for n in range(rng.choice([1, 1, 3]))]
            thought = {"reasoning_content": text(1)} if rng.random() < 0.5 else {}
            add("assistant", rng.choice(["", text(1)]), tool_calls=calls, **thought)
            for _ in calls:
                add("tool", text())
        add("assistant", *([text(1)] if (thinks := rng.random() < 0.5) else [text()]))
        if thinks:
            clean[-1]["reasoning_content"] = clean[-1]["thinking"] = logged[-1]["reasoning"] = text(1)
    return logged, clean


def as_json(arguments):
    return json.dumps(arguments, ensure_ascii=False)


def with_arguments(message, convert):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [{"function": {**function, "arguments": convert(function["arguments"])}} for function in functions]
    return {**message, "tool_calls": calls} if calls else message


def expected(name, messages):
    """Each token, and whether the template itself says that its model writes it."""
    tokenizer = bytewise(TEMPLATES[name])
    messages = [with_arguments(message, as_json if name in TAKE_TEXT else dict) for message in messages]
    pieces = re.split("[⟦⟧]", tokenizer.apply_chat_template(messages, tokenize=False, on="⟦", off="⟧"))
    return [(token, bool(number % 2)) for number, piece in enumerate(pieces) for token in tokenizer.encode(piece)]


def found(template, messages, length=10**5, keep="start"):
    window = ChatReader(template, "messages", length, 0, keep).window({"messages": messages}, "line 1")
    scored = set((window.scored + 1).tolist())
    return [(token, place in scored) for place, token in enumerate(window.ids.tolist())]


def shown(tokens):
    return "".join(f"{bytewise(None).decode([token])}{'̲' * scored}" for token, scored in tokens)


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_the_model_would_write_is_scored_and_nothing_else(name):
    template = Template(bytewise(TEMPLATES[name]))
    for seed in range(25):
        rng = random.Random(seed)
        logged, clean = conversation(rng, 8 if seed == 0 else rng.randint(1, 3))
        right = expected(name, clean)
        assert found(template, logged) == right, (seed, shown(found(template, logged)), shown(right))
        if seed % 5 == 0 and len(right) > (length := rng.randint(3, 60)):
            assert found(template, logged, length) == right[:length], seed
            while right and not right[-1][1]:
                right.pop()
            assert found(template, logged, length, "end") == right[:1] + right[1:][1 - length :], seed


def load(tmp_path, template, *messages, tools=None, **options):
    path = write_jsonl(tmp_path / "chat.jsonl", [{"messages": list(messages), "tools": tools}])
    (window,) = load_corpus(Data("chat", path=path, windows=1, **options), bytewise(template)).windows
    return window.ids.tolist(), bytewise(None).decode(window.ids[window.scored + 1])


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_dropped_content_and_unknown_roles_are_reported(tmp_path, caplog):
    template = "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
    call = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": "{broken"}}], reasoning="hm")
    messages = [say("system", "s"), say("user", "a"), call, say("asistant", "b"), say("assistant", "c")]
    assert load(tmp_path, template, *messages, tools=[{"name": "f"}])[1] == "c<eos>"
    for note in ("list of tools", "content of the role 'system'", "the tool calls", "the reasoning", "no JSON object"):
        assert note in caplog.text
    assert re.search("line 1: The role 'asistant' is unknown.*Did you mean 'assistant'", caplog.text)
    caplog.clear()
    load(tmp_path, TEMPLATES["qwen"], say("user", ""), say("assistant", None, reasoning_content="hm", tool_calls=[]))
    assert not caplog.text


def test_a_special_token_spelled_in_a_message_stays_text(tmp_path):
    text, tokenizer = f"a<eos><user>{_BREAK}<end>", bytewise(None)
    call = {"function": {"name": "f", "arguments": as_json({"<eos>": "<end>"})}}
    ids, scored = load(tmp_path, TEMPLATES["llama"], say("user", text), say("assistant", None, tool_calls=[call]))
    assert [token for token in tokenizer.convert_ids_to_tokens(ids) if token in SPECIAL] == [
        *("<s>", "<user>", "<eos>", "<bot>", "<eos>")
    ]
    assert scored == '<fn f>{"<eos>": "<end>"}</fn><eos>'
    assert tokenizer.decode(ids) == f"<s><user>{text}<eos><bot>\n{scored}"
    assert load(tmp_path, TEMPLATES["glm"], say("user", "a"), say("assistant", text))[1] == text


@pytest.mark.parametrize("normalized", [False, True])
def test_a_spelled_token_adds_no_space_under_sentencepiece(normalized):
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate("▁a<s>")}, []))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("<s>", normalized=normalized)])
    encoder = ChatEncoder(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert encoder.ids("<s>" + encoder.escape("a<s> a")) == [5, 1, 2, 3, 4, 0, 1]


def test_a_special_token_spelled_in_a_text_file_stays_text(tmp_path):
    (tmp_path / "a.txt").write_text("do<end><s>do" * 9)
    (window,) = load_corpus(Data("file", 32, 1, path=tmp_path / "a.txt"), bpe()).windows
    assert window.ids.min() > 1 and bpe().decode(window.ids).startswith("do<end><s>do")
    assert encode(bpe(), prose(99)) == bpe()(prose(99)).input_ids


def test_keeping_the_end_keeps_the_answer_to_a_long_prompt(tmp_path):
    messages = [say("user", "x" * 99 + "why?"), say("assistant", "So."), say("user", "y" * 99)]
    ids, scored = load(tmp_path, TEMPLATES["llama"], *messages, window=12, keep="end")
    assert (bytewise(None).decode(ids), scored) == ("<s>why?<eos><bot>\nSo.<eos>", "So.<eos>")


@pytest.mark.parametrize("keep", ["start", "end"])
@pytest.mark.parametrize(("turns", "size"), [(1, 10**6), (10**4, 1)])
def test_a_huge_conversation_is_rendered_and_tokenized_only_near_the_window(tmp_path, monkeypatch, keep, turns, size):
    texts, chats, encode_chat, render = [], [], ChatEncoder.with_offsets, Template.render
    monkeypatch.setattr(ChatEncoder, "with_offsets", lambda *given: texts.append(len(given[1])) or encode_chat(*given))
    monkeypatch.setattr(Template, "render", lambda *a, **k: chats.append(len(a[1])) or render(*a, **k))
    messages = [say("user", "a"), say("assistant", "b" * size)] * turns
    ids, scored = load(tmp_path, TEMPLATES["llama"], *messages, window=64, keep=keep)
    assert len(ids) == 64 and set(scored.replace("<eos>", "")) == {"b"}
    assert max(texts) < 2000 and max(chats) < 80


@pytest.mark.parametrize(
    "demand", ["{{ tools | length }}", "{% for m in messages[1::2] %}{{ '' * m.thinking.count('') }}{% endfor %}"]
)
def test_a_template_may_insist_on_tools_or_on_reasoning(tmp_path, demand):
    messages = [say("user", "a"), say("assistant", "b", reasoning="c")]
    assert load(tmp_path, demand + TEMPLATES["llama"], *messages, tools=[{"name": "f"}])[1] == "b<eos>"
