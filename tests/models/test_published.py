"""Checkpoints laid out as their makers publish them."""

import pytest
from transformers import AutoModelForImageTextToText

from kvlab.models.backend import Backend
from kvlab.models.loading.source import ModelSource
from kvlab.models.model import Model
from tests.checkpoints.models import composite, save_fp8
from tests.checkpoints.writers import save_shards
from tests.models.test_dequantized import assert_same_logits

CPU = Backend("cpu")


def load(folder):
    return ModelSource(str(folder)).load(CPU)


@pytest.mark.parametrize("family", ["mistral3", "qwen2_5_vl", "qwen3_5"])
def test_an_image_text_checkpoint_loads_plain_and_in_fp8(tmp_path, family):
    model = composite(family)
    model.save_pretrained(tmp_path / "plain")
    loaded = load(tmp_path / "plain")
    assert_same_logits(loaded, model)
    assert len(Model(loaded).layout.layers) == 2
    footprint = ModelSource(str(tmp_path / "plain")).footprint(CPU, 8)
    assert footprint.weights == sum(weight.nbytes for weight in loaded.parameters())
    model.config.save_pretrained(save_shards(tmp_path / "rounded", save_fp8(model, tmp_path / "fp8")))
    assert_same_logits(load(tmp_path / "fp8"), AutoModelForImageTextToText.from_pretrained(tmp_path / "rounded"))
