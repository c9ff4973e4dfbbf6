"""Small chat templates with the habits of real ones.

Each writes `on` and `off` around what its model would write. Only the tests define those two, so kvlab sees neither.
"""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<s>", "<eos>", "<end>", "<stop>", "<call>", "<user>", "<tool>", "<bot>", "<system>"]
_LAST_USER = """{% set ns = namespace(user=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.user = loop.index %}{% endif %}{% endfor %}"""
_CALLS = "{% for c in m.tool_calls %}<fn {{ c.function.name }}>ARGUMENTS</fn>{% endfor %}"
_JSON = _CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
_LOOPED = _CALLS.replace("ARGUMENTS", "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}")
_JOINED = _CALLS.replace("ARGUMENTS", "{{ ' ' + c.function.arguments }}")
_PRINTED = _CALLS.replace("ARGUMENTS", "{{ c.function.arguments }}")
_NAMELESS = _JSON.replace(" {{ c.function.name }}", "")


def _template(reply, prompt, given="<{{ m.role }}>{{ m.content | trim }}<end>", last=""):
    turns = "{% for m in messages %}{% if m.role == 'assistant' %}" + reply + "{% else %}" + given
    ending = "{% endif %}{% endfor %}{% if add_generation_prompt %}" + prompt + "{% else %}" + last + "{% endif %}"
    return ("<s>" + _LAST_USER + turns + ending).replace("\n", "").replace("¶", "{{ '\\n' }}")


TEMPLATES = {
    # Tests for the key alone, drops the content beside a call, and quotes results.
    "llama": _template(
        "<bot>¶{{ on }}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name and '' }}"
        + _JSON
        + "{% else %}{{ m.content | trim }}{% endif %}<eos>{{ off }}",
        "<bot>¶",
        "<{{ m.role }}>{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<eos>",
    ),
    # The prompt opens the reasoning, which only the turns after the last question keep.
    "qwen": _template(
        """<bot>¶{% if loop.index < ns.user %}{{ on }}
{% elif m.reasoning_content %}<think>¶{{ on }}{{ m.reasoning_content | trim }}¶</think>¶
{% else %}<think>¶¶</think>¶{{ on }}{% endif %}{{ m.content | trim }}"""
        + _LOOPED
        + "<end>{{ off }}¶",
        "<bot>¶<think>¶{% if enable_thinking is false %}¶</think>¶{% endif %}",
    ),
    # The model writes its channel, and a turn has three ends. A result needs its call, and repeats its name.
    "harmony": _template(
        """{% set ns.name = m.tool_calls[0].function.name if m.tool_calls %}<bot>{{ on }}
{% if m.thinking and loop.last and not add_generation_prompt %}analysis:{{ m.thinking }}<end><bot>{% endif %}
{% if m.tool_calls %}"""
        + _JSON
        + """<call>{% else %}final:{{ m.content }}
{{ '<stop>' if loop.last and not add_generation_prompt else '<end>' }}{% endif %}{{ off }}""",
        "<bot>",
        """<{{ m.role }}>{% if m.role == 'tool' %}{{ ns.name or raise_exception('a result needs a call') }}{% endif %}
{{ m.content }}<end>""",
    ),
    # Nothing ends a turn but the next one's first token.
    "glm": _template(
        """<bot>{% if m.reasoning_content and loop.index > ns.user %}<think>{{ on }}{{ m.reasoning_content }}</think>
{% else %}</think>{{ on }}{% endif %}{{ m.content | trim }}"""
        + _LOOPED
        + "{% if not loop.last %}<{{ loop.nextitem.role }}>{% endif %}{{ off }}",
        "<bot>{{ '</think>' if enable_thinking is false else '<think>' }}",
        "{% if loop.first or loop.previtem.role != 'assistant' %}<{{ m.role }}>{% endif %}{{ m.content }}",
    ),
    # Arguments are text, no header follows a result, and the history keeps half of the prompt's tags.
    "deepseek": _template(
        "{% if loop.previtem.role == 'user' %}<bot></think>{% endif %}{{ on }}{{ m.content }}"
        + _JOINED
        + "<eos>{{ off }}",
        "{% if messages[-1].role == 'user' %}<bot><think></think>{% endif %}",
    ),
    # Results lie inside the model's turn, between a message's calls and its content.
    "gemma": _template(
        "{% if loop.previtem.role == 'user' %}<bot>¶{% endif %}{{ on }}{% if m.tool_calls %}"
        + _LOOPED
        + """<tool>{{ off }}{% set results = messages[loop.index : loop.index + m.tool_calls | length] %}
{% for r in results %}result:{{ r.content }}<stop>{% endfor %}
{% if m.content %}{{ on }}{{ m.content | trim }}<end>{{ off }}¶{% endif %}
{% else %}{{ m.content | trim }}<end>{{ off }}¶{% endif %}""",
        "{% if messages[-1].role == 'user' %}<bot>¶<thought></thought>{% endif %}",
        "{% if m.role != 'tool' %}<{{ m.role }}>{{ m.content | trim }}<end>¶{% endif %}",
    ),
    # No generation prompt, and the system prompt moves to the last question.
    "mistral": _template(
        "{{ on }}{{ m.content }}" + _PRINTED + "<eos>{{ off }}",
        "",
        """{% if m.role != 'system' %}<{{ m.role }}>
{{ messages[0].content if loop.index == ns.user and messages[0].role == 'system' }}{{ m.content }}<end>{% endif %}""",
    ),
    # A result is followed by a line end, unless it is the last message.
    "hermes": _template(
        "<bot>¶{{ on }}{{ m.content }}" + _JSON + "<end>{{ off }}",
        "<bot>¶",
        "<{{ m.role }}>{{ m.content }}</r>{% if m.role == 'tool' and not loop.last %}¶{% endif %}<end>",
    ),
    # The end of the text follows the last turn, and a call is only its arguments.
    "phi": _template("<bot>¶{{ on }}{{ m.content }}" + _NAMELESS + "<end>{{ off }}¶", "<bot>¶", last="<eos>"),
}
TAKE_TEXT = ("deepseek", "mistral")


@cache
def bytewise(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<eos>", chat_template=template)


def _calling(call):
    turn = "<bot>¶{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    return _template(
        turn + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<end>", "<bot>¶"
    )


_EACH = "{% for k, v in f.arguments.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"
# Ways to write a call from which any arguments can be read back.
CALLING = {
    "json_in_tags": _calling('<use>¶{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}¶</use>'),
    "bare_json": _template(
        '<bot>¶{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": '
        "{{ c.function.arguments | tojson }}}{% else %}{{ m.content }}{% endfor %}<eos>",
        "<bot>¶",
    ),
    "name_and_id": _calling("[CALL]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
    "xml": _calling(
        "<use>¶<fn={{ f.name }}>¶" + _EACH + "<arg={{ k }}>¶" + _VALUE + "¶</arg>¶{% endfor %}</fn>¶</use>"
    ),
    "xml_pairs": _calling("<use>{{ f.name }}" + _EACH + "<k>{{ k }}</k><v>" + _VALUE + "</v>{% endfor %}</use>"),
    "own_quotes": "{% macro show(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ ',' * (not loop.last) }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + _calling("<use>call:{{ f.name }}{{ show(f.arguments) }}</use>"),
}
