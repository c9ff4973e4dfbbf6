import re

import torch

from kvlab.data.mix import with_mix
from kvlab.data.sources import Data, load_calibration, load_corpus
from kvlab.data.windows import Corpus
from kvlab.hf import gradients
from kvlab.hf.model import Model
from kvlab.models.loading.tiny import tiny_model, tiny_tokenizer
from tests.hf.oracle import tokens

TOKENIZER, DATA = tiny_tokenizer(), Data("builtin", 1024, 2)


def corpora():
    scored = load_corpus(DATA, TOKENIZER)
    return load_calibration(DATA, TOKENIZER, scored, None, 1024, 8), scored


def test_the_mix_adds_three_kinds_of_text_and_none_in_a_tasks_form():
    own, scored = corpora()
    mixed = with_mix(own, scored, TOKENIZER, 1024)
    assert (mixed.mixed, mixed.windows[6:], mixed.text_hash) == (6, own.windows, own.text_hash)
    prose, code, records = ("".join(TOKENIZER.decode(w.ids) for w in mixed.windows[at : at + 2]) for at in (0, 2, 4))
    assert mixed.records == range(4, 6)
    assert " the " in prose
    assert "import " in code
    assert '"user": ' in records
    assert not re.search(r"(?m)^[a-z]{6} = \d{4}$|pass key|magic", prose + code + records)


def test_the_mix_passes_over_what_is_scored():
    own, scored = corpora()
    first = with_mix(own, scored, TOKENIZER, 1024).windows[:6]
    second = with_mix(own, Corpus(first, ""), TOKENIZER, 1024).windows[:6]
    assert len(second) == 6
    assert not any(torch.equal(a.ids, b.ids) for a in first for b in second)


def test_copying_adds_the_gradient_of_the_copied_tokens_margins(monkeypatch):
    model, window = Model(tiny_model(dtype=torch.float64)), tokens(128)[0]
    ids, signs = gradients._with_copies(window, 3)
    assert torch.equal(ids[:96], window[:96])
    assert all((window[:96].unfold(0, 16, 1) == span).all(1).any() for span in ids[96:].split(16))
    assert signs.nonzero()[:, 0].tolist() == [*range(98, 111), *range(114, 127)]

    plain = gradients.backward_pass(model, ids, 3)[1][0]
    copying = gradients.backward_pass(model, window, 3, copying=True)[1][0]
    values = []
    model.hf.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, args, output: values.append(output))
    odds = torch.logit(model.hf(ids[None]).logits[0, :-1].softmax(-1).gather(1, ids[1:, None])[:, 0])
    (expected,) = torch.autograd.grad(gradients._COPY_WEIGHT * (odds * signs[:-1]).sum(), values)
    added = (copying.v_gradient - plain.v_gradient).transpose(1, 2).flatten(2)
    torch.testing.assert_close(added, expected, atol=1e-4, rtol=0)
