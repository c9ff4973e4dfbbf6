"""Saved tables recognize a part of the text that they were fitted on."""

import pytest
import torch

import kvlab
from kvlab.data.overlap import passage_hashes, repeated_share
from kvlab.data.windows import Corpus, Window, text_window

TEXT = torch.randint(50000, (20000,), generator=torch.Generator().manual_seed(0)).tolist()


def windows(start, count, size=1024):
    cuts = (TEXT[first : first + size] for first in range(start, start + count * size, size))
    return Corpus(tuple(text_window(ids, 0, None) for ids in cuts), "")


def conversations(*starts):
    """Each has the same system prompt of 600 tokens, and then a reply of 100."""
    ids = (torch.tensor(TEXT[:600] + TEXT[start : start + 100]) for start in starts)
    return Corpus(tuple(Window(each, torch.arange(599, 699)) for each in ids), "", independent=True)


def test_the_share_of_a_text_that_was_calibrated_on_is_found_however_its_windows_are_cut():
    passages = passage_hashes(windows(10_000, 4))
    assert repeated_share(windows(0, 9), passages) == 0
    assert repeated_share(windows(0, 1, 16384), passages) == 4 * 3 * 256 / 16384  # BOS is in each first passage
    assert 0.1 < repeated_share(windows(77, 16), passages) <= 0.25


def test_a_shared_system_prompt_is_no_overlap_and_a_shared_conversation_is():
    passages = passage_hashes(conversations(1000, 2000))
    assert repeated_share(conversations(3000, 4000), passages) == 0
    assert repeated_share(conversations(3000, 2000), passages) == 256 / 1400


@pytest.mark.usefixtures("no_plots")
def test_a_searched_policy_is_refused_on_windows_that_reach_its_calibration_text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, TEXT))[: 8 * 64 + 7])
    text = "model=tiny", "data=file", f"data.path={tmp_path}/text.txt", "data.window=64", "yardstick=false"
    search = "runner=search", "search.bits=4", "search.space=fixed", "search.check_tasks=false", "search.presets=[]"
    kvlab.run(*text, *search, "data.windows=2", "calibration.windows=4", "calibration.mix=false", f"out={tmp_path}")
    saved = *text, "policy=file", f"policy.path={tmp_path}/policy.yaml", "measures=[logits]", f"out={tmp_path}/again"
    assert kvlab.run(*saved, "data.windows=4").summary["table_bytes"].item() > 0
    with pytest.raises(kvlab.InputError, match=r"fitted on about \d+% of the text to be scored"):
        kvlab.run(*saved, "data.windows=8")
