"""kvlab's scores against those of a plain client, on two real llama-servers. This downloads SmolLM2-135M-Instruct."""

import json
import re
import runpy
from pathlib import Path
from statistics import fmean
from urllib.request import Request, urlopen

import pytest

import kvlab
from kvlab.models.loading.source import ModelSource
from kvlab.write_gguf import write_gguf
from tests.prefix.test_slots import server

ROOT = Path(__file__).parents[2]
OPTIONS = "-c", "1024", "-np", "1"

pytestmark = [pytest.mark.engine("llama.cpp"), pytest.mark.usefixtures("no_plots")]


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.gguf"
    write_gguf(ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct").files(), path, "smollm")
    return path


def plain_reply(url, question, chat, tokens):
    prompt = question["context"] + question["question"]
    body = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    body |= {"temperature": 0, "max_tokens": tokens, "cache_prompt": False}
    route = "chat/completions" if chat else "completions"
    with urlopen(
        Request(f"{url}/v1/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    ) as reply:
        (choice,) = json.load(reply)["choices"]
    return choice["message"]["content"] if chat else choice["text"].partition("\n")[0]


@pytest.mark.parametrize("chat", [False, True])
def test_the_scores_are_those_of_a_plain_client(gguf, tmp_path, chat):
    lookups = list(runpy.run_path(ROOT / "scripts/compare_llama_server.py")["questions"]())
    questions, tokens = lookups[: 4 if chat else 12], 20 if chat else 7
    for question in questions if chat else ():
        question["context"] = question["context"].partition("\n\n")[0] + "\n"
        question["question"] = f"What is the value of {question['question'].removesuffix(' =')}?"
    (file := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    asked = "runner=tasks", f"tasks.path={file}", f"tasks.chat_template={chat}", f"tasks.new_tokens={tokens}"

    with (
        server(gguf, tmp_path, *OPTIONS) as reference,
        server(gguf, tmp_path, *OPTIONS, "-ctk", "q4_0", "-ctv", "q4_0") as url,
    ):
        sides = {"": url, "_ref": reference}
        replies = {side: [plain_reply(at, q, chat, tokens) for q in questions] for side, at in sides.items()}
        runs = [kvlab.run(*asked, f"server.url={url}", f"server.reference={reference}", f"out={tmp_path / 'urls'}")]
    if not chat:
        launch = "server.launch=llama-server", f"server.gguf={gguf}", "server.args=-t 1 -c 1024"
        policy = "policy=llamacpp", "policy.type_k=q4_0", "policy.type_v=q4_0"
        runs.append(kvlab.run(*asked, *launch, *policy, f"out={tmp_path / 'launched'}"))

    assert replies[""] != replies["_ref"]
    for side, texts in replies.items():
        scores = [float(str(q["answer"]) in re.findall(r"\d+", text)) for q, text in zip(questions, texts, strict=True)]
        print(side or "q4_0", scores)
        assert any(scores)
        for run in runs:
            assert list(run.tasks[f"score{side}"]) == scores
            assert run.summary[f"task_score{side}"][0] == pytest.approx(fmean(scores))
            assert all(map(str.startswith, texts, run.tasks[f"output{side}"].str.rstrip()))
    assert all(run.summary["kl_estimate"][0] > 0 == run.summary["noise_changed"][0] for run in runs)
