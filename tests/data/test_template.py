from kvlab.data.template import Template
from kvlab.models.loading.tiny import tiny_tokenizer


def test_a_template_that_writes_the_date_gives_the_same_prompt_on_every_day(monkeypatch):
    tokenizer = tiny_tokenizer()
    dated = """{% if strftime_now %}{{ strftime_now('%d %B %Y') + strftime_now(", %H:%M:%S: ") }}{% endif %}"""
    monkeypatch.setattr(tokenizer, "chat_template", dated + "{{ messages[0].content }}")
    assert Template(tokenizer).render([{"role": "user", "content": "hello"}]) == "01 January 2027, 00:00:00: hello"
