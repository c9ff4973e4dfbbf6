from contextlib import suppress

import pytest
import torch

import kvlab
from kvlab.cli.main import main
from kvlab.data.sources import Data, load_corpus
from kvlab.models.loading.tiny import tiny_model, tiny_tokenizer
from kvlab.prefix.budget import find_step
from kvlab.prefix.fit import CalibrationPrefix
from kvlab.prefix.meter import PrefixMeter
from kvlab.tasks.recall import Recall
from tests.prefix.fitted import held, run

pytestmark = pytest.mark.usefixtures("no_plots")
SMALL = ("runner=prefix", "model=tiny", "data.window=160", "data.windows=2", "calibration.windows=4")


@pytest.fixture
def little_text(monkeypatch):
    monkeypatch.setattr("kvlab.prefix.fit._TOKENS_AN_INPUT", 0)


@torch.no_grad()
def test_the_figures_are_those_of_the_written_codec_beside_its_rivals(tmp_path, capsys):
    options = "prefix.bits=2", "prefix.task_samples=1", "label=own", f"out={tmp_path}"
    assert main([*SMALL[:-1], *options]) == 0  # by default a fit takes as many windows as its tables need
    assert "verdict on lookups, at a limit of 2 points, is 'unsettled': the unquantized" in capsys.readouterr().out
    results = kvlab.load(tmp_path)
    rows, hf = results.summary.set_index("label"), tiny_model()
    codec, sizes, kls = kvlab.PrefixCodec.load(tmp_path / "prefix.safetensors", hf), [], []
    for window in load_corpus(Data("builtin", 160, 2), tiny_tokenizer()).windows:
        exact = run(hf, window.ids[None, :120])[1]
        data = codec.pack(exact, window.ids[:120])
        sizes.append(8 * len(data) / sum(x.numel() for x in held(exact)))
        log_q, log_p = (
            run(hf, window.ids[None, 120:-1], own)[0].log_softmax(-1) for own in (codec.unpack(data)[0], exact)
        )
        kls.append(float((log_p.exp() * (log_p - log_q)).sum(-1).mean()))
    own = rows.loc["own"]
    assert own[["bits_per_value", "kl"]].tolist() == pytest.approx([sum(sizes) / 2, sum(kls) / 2], rel=0.01)
    assert 0.9 * 1.9 <= own["predicted_bits"] <= 1.9
    assert (own["task_answers"], own["budget_met"]) == (12, True)
    assert rows["role"].to_dict() == dict.fromkeys(rows.index, "rival") | {"own": "own"}
    assert {"lossless", "one transform across all layers"} <= set(rows["method"])
    rivals = rows.drop("own").rename(lambda label: label.partition(" (")[0].rpartition("=")[2])
    with_ids = 32 / (sum(x.numel() for x in held(exact)) / 159)
    assert rivals.loc[["q8_0", "q4_0", "fp8"], "bits_per_value"].tolist() == pytest.approx(
        [bits + with_ids for bits in (8.5, 4.5, 8)], abs=1e-3
    )
    assert rivals.loc["lossless", "kl"] < 1e-5
    assert rivals.loc["one transform across all layers", "bits_per_value"] == pytest.approx(
        own["bits_per_value"], rel=0.1
    )
    assert own["kl"] < rivals.loc["one transform across all layers", "kl"]


def test_copying_weighs_more_in_the_records_of_the_mix_alone(monkeypatch, little_text):
    weights, of = [], CalibrationPrefix.of
    monkeypatch.setattr(CalibrationPrefix, "of", lambda *given: weights.append(given[-1]) or of(*given))
    with suppress(kvlab.JobError):  # so little text may miss the budget
        kvlab.run(*SMALL, "prefix.bits=2", "prefix.task_samples=0", "prefix.rivals=false")
    assert weights == [1, 1, 3, 1, 1, 1]  # prose, code, records, and the user's text


def test_a_budget_of_kl_is_about_met_on_a_sliding_model_and_only_force_replaces_the_codec(tmp_path, little_text):
    options = ("prefix.kl=0.01", "prefix.task_samples=0", "prefix.presets=[]", "calibration.mix=false")
    first = *SMALL, "model.family=gemma3", *options, f"out={tmp_path}"
    with suppress(kvlab.JobError):  # so little text may miss the budget
        kvlab.run(*first)
    own = kvlab.load(tmp_path).summary.dropna(subset="budget_met")
    assert own["budget_met"].item() == (own["kl"].item() <= 0.01) == own["shortfall"].isna().item()
    assert own["kl"].item() == pytest.approx(0.01, rel=0.6)
    assert "One transform across all layers is left out" in own["remarks"].item()

    codec = (tmp_path / "prefix.safetensors").read_bytes()
    with suppress(kvlab.JobError):
        kvlab.run(*first)  # the same job is no second fit
    second = (
        *SMALL,
        "prefix.kl=0.1",
        "prefix.task_samples=0",
        "prefix.rivals=false",
        "calibration.mix=false",
        f"out={tmp_path}",
    )
    with pytest.raises(kvlab.InputError, match="is from another run"):
        kvlab.run(*second)
    assert (tmp_path / "prefix.safetensors").read_bytes() == codec
    with suppress(kvlab.JobError):  # whether it keeps its budget plays no part here
        kvlab.run(*second, "force=true")
    assert (tmp_path / "prefix.safetensors").read_bytes() != codec


def test_a_budget_of_task_drop_sets_the_step_on_lookups_that_are_not_scored(tmp_path, monkeypatch, little_text):
    """A tiny model finds no lookups, so the size of what was packed stands in for their loss."""
    options = (*SMALL, "prefix.task_drop=0.3", "prefix.task_samples=1", "prefix.rivals=false", f"out={tmp_path}")
    with pytest.raises(kvlab.InputError, match="finds only 0% of lookups"):
        kvlab.run(*options)
    asked, choosing, measure, held_out_drop = [], [], PrefixMeter.measure, Recall.held_out_drop

    def noting(self, storage, splits, *keep):
        if len(splits[0].window.ids) > 160:  # lookups are longer than the windows of text
            asked.extend(tuple(split.window.ids.tolist()) for split in splits)
        return measure(self, storage, splits, *keep)

    def size_as_drop(self, responder):
        held_out_drop(self, responder)
        choosing.append((asked.copy(), 8 / responder.bits_per_value / 100))
        asked.clear()
        return choosing[-1][1]

    monkeypatch.setattr("kvlab.tasks.recall._FEWEST_FOUND", 0)
    monkeypatch.setattr(PrefixMeter, "measure", noting)
    monkeypatch.setattr(Recall, "held_out_drop", size_as_drop)
    with pytest.raises(kvlab.JobError, match="verdict is 'unsettled', as the unquantized model scores only 0"):
        kvlab.run(*options)
    assert kvlab.load(tmp_path).summary[["task_contexts", "budget_met"]].to_numpy().tolist() == [[10, False]]
    assert len(asked) == 10  # no document is packed past the one that settles the drop
    assert not any({*asked} & {*ids} for ids, _ in choosing)
    assert 0.06 < choosing[-1][1] <= 0.09


@pytest.mark.parametrize(("power", "slope"), [(-0.4, -1), (-1.5, -1), (1, 1.7), (2.5, 1.7)])
def test_the_step_found_just_keeps_the_limit(power, slope):
    assert 0.98 * 3 <= find_step(lambda step: step**power, 3, 0.2, slope, 0.02, 8) ** power <= 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "give one budget"),
        ("prefix.task_drop=0.1 prefix.task_samples=0", "needs lookups"),
        ("prefix.bits=1 calibration.windows=1", "two calibration windows"),
        ("prefix.bits=1", "gives 720 tokens to fit on, and this model's tables need 1,536"),
        ("prefix.bits=1 model.family=gemma3 calibration.windows=16", "gives 1,128 tokens to fit sliding layers on"),
        ("prefix.bits=1 data.window=16", "32 tokens or more"),
        ("prefix.bits=1 prefix.rivals=false prefix.presets=[]", "no effect with prefix.rivals=false"),
        ("prefix.bits=1 data.score_from=8", "no effect with runner=prefix"),
        ("prefix.bits=1 cache.limit_gb=1", "no effect without prefix.task_drop"),
        ("prefix.bits=1 policy=kivi", "no effect with runner=prefix"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, options, words):
    with pytest.raises(kvlab.InputError, match=words):
        kvlab.run(*SMALL, *options.split(), f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
