"""The expected values are what the parsers of vLLM 0.36 return: hermes, llama3_json, mistral, kimi_k2 and others."""

import pytest

from kvlab.data.template import Template
from kvlab.tasks.calls import Call
from kvlab.tasks.outputs import OutputReader
from tests.data.templates import CALLING, TEMPLATES, _calling, _template, bytewise

OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
ALL = CALLING | {
    "bare_arguments": _calling(OBJECT + "{{ '; ' * (not loop.last) }}"),
    "listed": _calling("{{ '[CALLS][' if loop.first else ', ' }}" + OBJECT + "{{ ']' * loop.last }}"),
    "closed": _calling("<begin>{{ f.name }}<args>{{ f.arguments | tojson }}<done>{{ '<all>' * loop.last }}"),
}
F = '{"name": "f", "arguments": {"x": 1}}'
STRING, OTHER_KEY = F.replace('{"x": 1}', '"{\\"x\\": 1}"'), F.replace("arguments", "parameters")
RETURNED = {
    "json_in_tags": [f"<use>{F}</use>", f"So: <use>\n{F}\n</use> Done.", f"<use>{F}"],
    "bare_json": [F, OTHER_KEY, f"<|python_tag|>{F}", f"{F};"],
    "bare_arguments": [F, OTHER_KEY],
    "listed": [f"[CALLS][{F}]", f"[CALLS] [{F}] Done.", f"[CALLS]{F}"],
    "name_and_id": ['[CALL]f[CALL_ID]a[ARGS]{"x": 1} Done.'],
    "closed": ['<begin>f<args>{"x": 1}<done><all>'],
    "own_quotes": ["<use>call:f{x:1}</use>"],
    "xml": ["<use><fn=f><arg=x>1</arg></fn></use>"],
}
MALFORMED = {
    "json_in_tags": [
        *(
            f"<use>{body}</use>"
            for body in (F + "}", F + " Done.", F + F, f"[{F}]", '{"name": "f"}', STRING, OTHER_KEY)
        ),
        *(f"<use>{F}{rest}" for rest in ("</us>", " Done.", "</use><use>")),
    ],
    "bare_json": [F + "}", F + " Done.", STRING, '<|python_tag|>{"name": "f"}'],
    "bare_arguments": [F + F],
    "listed": [f"[CALLS][{F}}}]", f"[CALLS][{F}"],
    "closed": [f'<begin>f<args>{{"x": 1}}{rest}' for rest in ("}<done>", " ok<done>", "<don>")]
    + ['<begin>f g<args>{"x": 1}<done>'],
    "own_quotes": ["<use>call:f{x:1}}</use>", "<use>call:f{x:1}</us>"],
    "xml": ["<use><fn=f><arg=x>1</ar></fn></use>"],
}


def reader(template):
    return OutputReader(Template(bytewise(template)))


@pytest.mark.parametrize("name", RETURNED)
def test_a_call_is_read_only_where_the_server_would_return_it(name):
    read = reader(ALL[name]).read
    assert [output for output in RETURNED[name] if read(output).calls != [Call("f", {"x": 1})]] == []
    assert [output for output in MALFORMED.get(name, ()) if read(output).calls is not None] == []
    assert read("No.").calls == read('{"name": "Ann"}').calls == read('{"parameters": 3}').calls == []


BLOCKS = """{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}
{{ '[MIND]' ~ b.thinking ~ '[/MIND]' if b.type == 'thinking' else b.text }}{% endfor %}{% endif %}<end>"""
BEFORE_CALLS = """{% if m.tool_calls and m.reasoning %}<|lane>mind¶{{ m.reasoning }}<lane|>{% endif %}
{% for c in m.tool_calls %}<use>{{ c.function | tojson }}</use>{% endfor %}{{ m.content }}<end>"""


@pytest.mark.parametrize(
    ("template", "opener", "closer"),
    [
        (_template("<bot>" + BLOCKS, "<bot>"), "[MIND]", "[/MIND]"),
        (_template("<bot>" + BEFORE_CALLS, "<bot>"), "<|lane>mind\n", "<lane|>"),
        (TEMPLATES["hermes"], "<think>", "</think>"),
    ],
    ids=["typed blocks", "before calls", "unmarked"],
)
def test_reasoning_has_the_templates_marks_and_stands_only_at_the_start(template, opener, closer):
    answer = reader(template).answer
    assert answer(f"{opener}4831?{closer}7305") == answer(f"4831?{closer}7305", opened=True) == "7305"
    assert answer(f"{opener}4831") == ""
    assert answer(f"4831 {closer} 7305") == f"4831 {closer} 7305"


@pytest.mark.parametrize("name", CALLING)
def test_a_mark_of_reasoning_inside_an_argument_is_text(name):
    tokenizer, function = bytewise(CALLING[name]), {"name": "f", "arguments": {"x": "a </think> b"}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": function}]}]
    output = tokenizer.apply_chat_template(messages, tokenize=False).partition("<bot>\n")[2]
    assert reader(CALLING[name]).read(output).calls == [Call(**function)]
