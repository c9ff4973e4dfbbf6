import shlex
from pathlib import Path

import pytest

from kvlab.config.compose import Composer, compose_policy
from kvlab.config.sweep import expand
from kvlab.errors import InputError

HOME = "${oc.env:HOME}"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("experiments").mkdir()


def jobs_of(*arguments, multirun=True):
    return expand(Composer(), ["model=tiny", *arguments], multirun)


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        *((text, text) for text in ("Summarize this, briefly", HOME, rf"a\{HOME} ${{", "???", "42", '"Yes" or "No"')),
        (f"'{HOME}, twice'", f"{HOME}, twice"),
    ],
)
def test_text_is_used_and_saved_as_typed(typed, text):
    keys = "label", "policy.name", "policy.about", "generate.instruction", "generate.prompts"
    (job,) = jobs_of("runner=generate", *(f"{key}={typed}" for key in keys))
    policy, saved = job.settings.policy, job.metadata.config
    used = {job.metadata.label, policy.name, policy.about, job.runner.instruction, *job.runner.prompts}
    assert used == {saved["generate"]["instruction"], saved["generate"]["prompts"], saved["policy"]["name"]} == {text}


@pytest.mark.parametrize(
    ("experiment", "typed"),
    [
        ("", [f"generate.prompts=['{HOME}']"]),
        ("", [f"generate.prompts=[{HOME}]"]),
        ("", [f"generate={{prompts:['{HOME}']}}"]),
        (f"generate: {{prompts: ['{HOME}']}}", []),
        (f"variants: {{a: 'generate.prompts=[{HOME}]'}}", []),
        (f"hydra: {{sweeper: {{params: {{generate.prompts: '[{HOME}]'}}}}}}", []),
    ],
)
def test_a_prompt_in_a_list_or_a_file_is_not_expanded(experiment, typed):
    Path("experiments/mine.yaml").write_text(experiment)
    (job,) = jobs_of("runner=generate", "+experiment=mine", *typed)
    assert [*job.runner.prompts] == job.metadata.config["generate"]["prompts"] == [HOME]


def test_a_files_name_may_refer_to_its_keys_but_not_to_the_environment():
    Path("p.yaml").write_text(f"bits: 3\nname: mine-${{policy.bits}}\nabout: {HOME}\nrules: [{{codec: t3}}]")
    policy = compose_policy(["policy=file", "policy.path=p.yaml"])
    assert (policy.name, policy.about) == ("mine-3", HOME)


def test_texts_in_quotes_are_swept_and_each_command_repeats_its_job():
    jobs = jobs_of("runner=generate", "generate.instruction='Why, then?',\"It's\nso\"")
    again = [jobs_of(*shlex.split(job.metadata.command)[3:], multirun=False)[0] for job in jobs]
    assert [job.runner.instruction for job in [*jobs, *again]] == ["Why, then?", "It's\nso"] * 2


def test_hydras_escape_of_a_comma_holds():
    assert jobs_of("runner=generate", r"generate.instruction=Go\, now")[0].runner.instruction == "Go, now"


@pytest.mark.parametrize(
    "typed", ["kivi policy.bits=2.5", "kivi policy.bits=9", "kvquant policy.outliers=2", "aged policy.young_bits=x"]
)
def test_an_error_names_the_key_that_was_typed(typed):
    with pytest.raises(InputError, match=f"^'?{typed.split()[1].partition('=')[0]}"):
        jobs_of(*f"policy={typed}".split())


@pytest.mark.parametrize(
    "typed",
    [
        "policy.sink=range(0,1000000)",
        "policy.sink=shuffle(range(0,1000000000000))",
        "sample.pages=range(0.1,1,1e-12)",
        "policy.sink=range(200) policy.recent=range(200)",
        "+experiment=two policy.sink=range(6000)",
        "extra=t3 policy.sink=range(6000)",
    ],
)
def test_a_sweep_has_a_limit(typed):
    Path("experiments/two.yaml").write_text("variants: {a: mode=t3, b: mode=m1}")
    with pytest.raises(InputError, match="more than 10,000 jobs"):
        jobs_of(*typed.split())


def doubling(step, times=13, first="x"):
    return f"a0: {first}\n" + "".join(f"a{i + 1}: {step.replace('#', f'a{i}')}\n" for i in range(times))


BOMBS = {
    "text": doubling("${policy.#}${policy.#}"),
    "lists": doubling("['${policy.#}', '${policy.#}']"),
    "relative": doubling("${.#}${ .# }"),
    "brackets": doubling("${policy[#]}${policy[#]}"),
    "select": doubling("${oc.select:policy.#}${oc.select:'policy.#',0}"),
    "computed": "p: policy\n" + doubling("${${policy.p}.#}${${policy.p}.#}"),
    "long text": doubling("${policy.#}${policy.#}", 9, "x" * 50_000),
    "aliases": f"a: &a [{'1, ' * 400}]\nb: [{'*a, ' * 300}]",
    "aliased text": f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 300}]",
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_policy_file_cannot_expand_without_limit(name):
    Path("p.yaml").write_text(BOMBS[name])
    with pytest.raises(InputError, match=r"more than [\d,]+ (values|interpolations)"):
        compose_policy(["policy=file", "policy.path=p.yaml"])


def test_a_label_shows_the_value_of_an_interpolation_but_not_of_the_environment(monkeypatch):
    def labels(*overrides):
        return [job.metadata.label for job in expand(Composer(), ["policy=llamacpp", *overrides], multirun=True)]

    tied = labels("policy.type_k=q8_0,q4_0", "policy.type_v=${policy.type_k}")
    assert tied == ["llamacpp type_k=q8_0 type_v=q8_0", "llamacpp type_k=q4_0 type_v=q4_0"]
    monkeypatch.setenv("TYPE", "q4_0")
    assert labels("policy.type_k=${oc.env:TYPE}") == ["llamacpp type_k=${oc.env:TYPE}"]
