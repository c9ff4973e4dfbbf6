"""`python -m kvlab.write_gguf`. test_compare_llamacpp.py checks that the file gives the model's logits."""

import json

import gguf

from kvlab.write_gguf import main
from tests.formats.checkpoints.models import tiny
from tests.runners.test_weights import saved


def test_the_command_writes_a_file_and_never_replaces_one(tmp_path, capsys):
    path = tmp_path / "model.gguf"
    arguments = [str(path), "--model", str(saved(tiny("llama"), tmp_path / "model")), "--pre-tokenizer", "gpt-2"]
    assert main(arguments) == 0
    assert gguf.GGUFReader(path).get_field("general.architecture").contents() == "llama"
    path.write_text("mine")
    assert main(arguments) == 2
    assert "exists" in capsys.readouterr().err
    assert path.read_text() == "mine"


def test_only_smollms_way_of_splitting_words_needs_no_name(tmp_path, capsys):
    path, folder = tmp_path / "model.gguf", saved(tiny("llama"), tmp_path / "model")
    assert main([str(path), "--model", str(folder)]) == 2
    assert "--pre-tokenizer" in capsys.readouterr().err
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    steps = [{"type": "Digits", "individual_digits": True}, tokenizer["pre_tokenizer"] | {"use_regex": True}]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert main([str(path), "--model", str(folder)]) == 0
    assert gguf.GGUFReader(path).get_field("tokenizer.ggml.pre").contents() == "smollm"


def test_another_architecture_is_sent_to_llama_cpps_converter(tmp_path, capsys):
    assert main([str(tmp_path / "model.gguf"), "--model", str(saved(tiny("qwen2"), tmp_path / "model"))]) == 2
    assert "convert_hf_to_gguf.py" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.gguf*"))
