"""tests/fixtures/prefixes/v1 has a codec, a packed prefix, and a slot that llama-server b9222 saved for `model`."""

import random
import runpy
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch
from urllib.request import urlopen

import pytest
import torch
from safetensors.torch import load_file

import kvlab
from kvlab import slots
from kvlab.data.public import builtin_text
from kvlab.models.loading.source import ModelSource
from kvlab.prefix.slots import read_slot, write_slot
from kvlab.write_gguf import write_gguf
from tests.formats.checkpoints.models import tiny
from tests.prefix.fitted import error, held, run
from tests.runners.test_weights import saved

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures/prefixes/v1"
CODEC, IDS = FIXTURES / "prefix.safetensors", [7 * at * at % 251 for at in range(60)]

needs_server = pytest.mark.engine("llama.cpp")


@cache
def model():
    """Weights from integer arithmetic, as random floats may differ in their last bit between processors."""
    hf = tiny("llama", bos_token_id=0, eos_token_id=0).requires_grad_(False)
    for number, weight in enumerate(hf.parameters()):
        codes = (torch.arange(weight.numel()) + number).square() * 7919 % 1009 % 251 - 125
        weight.copy_(codes.view_as(weight) / 512 + (weight.ndim == 1))
    return hf


def gguf_file(folder):
    write_gguf(saved(model(), folder), folder / "m.gguf", "gpt-2")
    return folder / "m.gguf"


def fit_on(gguf, *options):
    least = ("data.windows=1", "calibration.windows=2", "prefix.task_samples=0", "prefix.rivals=false")
    # Two windows can miss the budget, and the codec is still kept.
    with torch.enable_grad(), suppress(kvlab.JobError), patch("kvlab.prefix.fit._TOKENS_AN_INPUT", 0):
        kvlab.run("runner=prefix", "model=hf", f"model.name={gguf}", *least, *options, f"out={gguf.parent / 'codec'}")
    return kvlab.PrefixCodec.load(gguf.parent / "codec/prefix.safetensors", gguf)


@contextmanager
def server(gguf, folder, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t 1 -fa on --cache-ram 0 --no-warmup".split()
    with subprocess.Popen(["llama-server", "-m", gguf, "--slot-save-path", folder, *flags, *options]) as process:
        try:
            for _ in range(600):
                assert process.poll() is None
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_packed_prefix_of_version_1_unpacks_as_it_did():
    cache, ids = kvlab.PrefixCodec.load(CODEC, model()).unpack((FIXTURES / "packed.kvpx").read_bytes())
    assert ids.tolist() == IDS
    torch.testing.assert_close(
        torch.stack(held(cache)), load_file(FIXTURES / "unpacked.safetensors")["x"], atol=1e-3, rtol=0
    )


def test_a_recorded_slot_holds_the_models_own_cache_and_is_written_back_byte_for_byte():
    data, layers = (FIXTURES / "slot.bin").read_bytes(), kvlab.PrefixCodec.load(CODEC, model()).packer.layers
    prefix = read_slot(data, layers, interleaved=True)
    assert prefix.ids.tolist() == IDS
    exact = torch.cat(held(run(model(), torch.tensor([IDS]))[1]))
    assert error(torch.stack([x for pair in prefix.layers for x in pair]), exact) < 0.01
    assert write_slot(prefix, interleaved=True) == data


def test_the_command_packs_and_unpacks_a_slot_with_the_gguf_file(tmp_path, capsys):
    options, original = ["--codec", str(CODEC), "--model", str(gguf_file(tmp_path))], FIXTURES / "slot.bin"
    assert slots.main(["pack", str(original), str(tmp_path / "packed"), *options]) == 0
    assert slots.main(["unpack", str(tmp_path / "packed"), str(tmp_path / "slot"), *options]) == 0
    assert 2 * (tmp_path / "packed").stat().st_size < original.stat().st_size == (tmp_path / "slot").stat().st_size
    layers = kvlab.PrefixCodec.load(CODEC, model()).packer.layers
    ours, theirs = (read_slot(path.read_bytes(), layers, True) for path in (tmp_path / "slot", original))
    assert ours.slot == theirs.slot
    assert error(ours.layers[0][0], theirs.layers[0][0]) < 0.2
    assert slots.main(["unpack", str(original), str(tmp_path / "none"), *options]) == 2
    assert "not a packed prefix" in capsys.readouterr().err
    assert not (tmp_path / "none").exists()


def test_an_unknown_version_and_a_damaged_slot_are_refused():
    codec, data, rng = kvlab.PrefixCodec.load(CODEC, model()), (FIXTURES / "slot.bin").read_bytes(), random.Random(0)
    wrong = [(data[:4] + b"\5" + data[5:], "has version 5"), (data + data, "more than one cache"), (b"", "not a slot")]
    wrong += [(data[:8] + b"\xff" * 4 + data[12:], "cut off")]
    wrong += [(data[: rng.randrange(4, len(data))], "cut off") for _ in range(20)]
    for given, words in wrong:
        with pytest.raises(kvlab.InputError, match=words):
            codec.pack_slot(given)


def test_the_example_reuses_and_extends_a_stored_document(tmp_path, capsys):
    main, document = runpy.run_path(ROOT / "examples/prefix_generate.py")["main"], tmp_path / "document.txt"
    arguments = [str(saved(model(), tmp_path)), str(CODEC), str(document), " and", "--store", str(tmp_path / "store")]
    counts = []
    for lines in (3, 5, 5):
        document.write_text("the sea and the hill\n" * lines)
        main(arguments)
        counts.append([int(word) for word in capsys.readouterr().out.split()[1:4:2]])
    (none, short), (again, long), whole = counts
    assert (none, again, whole) == (0, short, [long, long])


@pytest.mark.usefixtures("no_plots")
def test_a_codec_fitted_on_the_gguf_file_packs_the_recorded_slot(tmp_path):
    gguf, slot = gguf_file(tmp_path), (FIXTURES / "slot.bin").read_bytes()
    codec = fit_on(gguf, "prefix.bits=4", "data.window=64")
    ours, theirs = (
        read_slot(data, codec.packer.layers, True) for data in (codec.unpack_slot(codec.pack_slot(slot)), slot)
    )
    assert 0 < error(ours.layers[-1][1], theirs.layers[-1][1]) < 0.5


@needs_server
def test_a_restarted_server_with_any_count_of_slots_reuses_the_tokens_of_a_packed_slot(tmp_path):
    gguf, complete = gguf_file(tmp_path), runpy.run_path(ROOT / "examples/prefix_llama_server.py")["complete"]
    codec, reused = kvlab.PrefixCodec.load(CODEC, gguf), []
    store = kvlab.PrefixStore(tmp_path / "store", codec)
    store.put(codec.pack(run(model(), torch.tensor([IDS[:10]]))[1], IDS[:10]))
    # After these lengths the model replies in ASCII. The server fails on a reply that ends inside a character.
    for length, options in {14: "-np 2", 30: "-np 2", 38: "-np 1", 51: "-np 3 -kvu", 59: ""}.items():
        with server(gguf, tmp_path, "-c", "768", *options.split()) as url:
            reused.append(complete(url, tmp_path / "slot", codec, store, IDS[:length], 1)["timings"]["cache_n"])
    assert reused == [10, 14, 30, 38, 51]
    assert (tmp_path / "slot").stat().st_mode & 0o777 == 0o600


@needs_server
@pytest.mark.usefixtures("no_plots")
def test_a_real_model_answers_from_the_middle_of_a_slot_packed_40_times_smaller(tmp_path):
    """It downloads SmolLM2-135M, and takes several minutes."""
    gguf, slot, text = tmp_path / "m.gguf", tmp_path / "slot", builtin_text()[20_000:30_000]
    write_gguf(ModelSource("HuggingFaceTB/SmolLM2-135M").files(), gguf, "smollm")
    codec = fit_on(gguf, "prefix.bits=0.3", "data.window=2176")
    post, cue = runpy.run_path(ROOT / "examples/prefix_llama_server.py")["post"], "\nThe code of the lighthouse is"
    with server(gguf, tmp_path, "-c", "4096") as url:
        document = f"{text[:5000]}{cue} 483920.\n{text[5000:]}"
        ids, question = (post(f"{url}/tokenize", content=own)["tokens"] for own in (document, cue))
        post(f"{url}/completion", prompt=ids, n_predict=1, id_slot=0)
        post(f"{url}/slots/0?action=save", filename=slot.name)
    packed = codec.pack_slot(slot.read_bytes())
    print(f"{len(ids)} tokens, {slot.stat().st_size} bytes, packed to {len(packed)}")
    assert len(ids) >= 2000
    assert slot.stat().st_size >= 40 * len(packed)
    slot.write_bytes(codec.unpack_slot(packed))
    with server(gguf, tmp_path, "-c", "4096") as url:
        post(f"{url}/slots/0?action=restore", filename=slot.name)
        reply = post(f"{url}/completion", prompt=ids + question, n_predict=8, temperature=0, id_slot=0)
    assert reply["timings"]["cache_n"] == len(ids)
    assert "483920" in reply["content"]
