import pytest
from transformers import AutoConfig, GPTNeoConfig

from kvlab.errors import InputError
from kvlab.models.configs import context_length, layout_from_config


def test_local_layers_are_not_sized_as_full_ones():
    with pytest.raises(InputError, match=r"gpt_neo.*local_attention"):
        layout_from_config(GPTNeoConfig())


@pytest.mark.parametrize("family", ["whisper", "t5", "bart", "t5gemma"])
def test_an_encoder_decoder_is_refused_from_its_config(family):
    with pytest.raises(InputError, match="encoder-decoder"):
        layout_from_config(AutoConfig.for_model(family))


@pytest.mark.parametrize(
    ("kind", "more", "tokens"),
    [
        ("yarn", {"original_max_position_embeddings": 64}, 256),
        ("yarn", {"original_max_position_embeddings": 16}, 64),
        ("dynamic", {}, 256),
        ("linear", {}, 256),
        ("llama3", {"original_max_position_embeddings": 32, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 64),
    ],
)
def test_rope_scaling_extends_the_context_once(kind, more, tokens):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}
    assert context_length(AutoConfig.for_model("qwen2", max_position_embeddings=64, rope_parameters=rope)) == tokens


def test_gemma_3_states_its_scaled_context():
    config = AutoConfig.for_model("gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8.0})
    assert config.rope_parameters["full_attention"]["factor"] == 8
    assert context_length(config) == config.max_position_embeddings
