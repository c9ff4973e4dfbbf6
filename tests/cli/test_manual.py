"""The manual's commands, figures and links."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import yaml

import kvlab
from kvlab.cache.accounting import Ledger
from kvlab.cache.storing import store
from kvlab.cache.tables import LayerSample, fit_tables
from kvlab.config.compose import compose_policy
from kvlab.layout import Layer, Layout
from kvlab.models.loading.tiny import tiny_model, tiny_tokenizer
from kvlab.numerics.rope import Rope
from kvlab.policies.plan import make_plan
from kvlab.policies.registry import build_policy

ROOT = Path(__file__).parents[2]
MANUAL = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in MANUAL if page.startswith("docs/guides/")]
SERVER_GUIDE = "docs/guides/check-server.md"  # tests/remote/test_launch.py runs its commands
PAGES = [*MANUAL, "CHANGELOG.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "results").rglob("*.md"))]
POLICIES = (ROOT / "docs/reference/policies.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def shrink(file, **changes):
    """Shadow a shipped config in the working folder, so that commands run word for word."""
    path = Path("configs") / file
    path.parent.mkdir(parents=True, exist_ok=True)
    config = yaml.safe_load((ROOT / path).read_text())
    (config.get(path.stem) or config).update(changes)
    path.write_text(yaml.safe_dump(config))


def commands(text):
    return [shlex.split(line, comments=True) for line in "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()]


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("page", ["README.md", *(page for page in GUIDES if page != SERVER_GUIDE)])
def test_the_commands_run_on_a_tiny_model(cli, page):
    shrink("data/builtin.yaml", window=192, windows=1)
    shrink("runner/search.yaml", presets=["mode=m0 mode.bits=2"], task_samples=1)
    shrink("runner/tasks.yaml", samples=1, max_contexts=1)
    for name, family in {"HuggingFaceTB/SmolLM2-135M": "llama", "openai-community/gpt2": "gpt2"}.items():
        for part in (tiny_model(family), tiny_tokenizer()):
            part.save_pretrained(name)
    text = (ROOT / page).read_text()
    for script in blocks(text, "python"):
        Path(re.match(r"# (\w+\.py)\n", script)[1]).write_text(script)
    assert len(commands(text)) > 1
    for words in commands(text):
        match words:
            case ["python", "-m", "kvlab", *arguments] | ["kvlab", *arguments]:
                code, printed = cli(*arguments)
                needs_right_answers = any(word.startswith("gate.task_") for word in arguments)
                assert code == (3 if needs_right_answers else 0), f"{words}\n{printed}"
            case ["python", "-c", program]:
                exec(program, {})
            case ["python", script]:
                runpy.run_path(script, run_name="__main__")
            case _:
                pytest.fail(f"{words} is no command of kvlab's")


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_takes_at_most_two_screens(page):
    assert len((ROOT / page).read_text().splitlines()) <= 60


def test_the_manual_stays_short():
    assert sum(len((ROOT / page).read_text().split()) for page in MANUAL) <= 21_000


def test_the_readme_leads_to_every_page():
    assert [page for page in MANUAL[1:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize(("choice", "bits"), re.findall(r"\| `((?:mode|policy)=\w+)` \| ([\d.]+) \|", POLICIES))
def test_the_catalogue_gives_the_counted_bits(choice, bits):
    x = torch.randn(1, 8, 256, 128, generator=torch.Generator().manual_seed(0))
    layer = Layer(0, 8, 128, 128, rope=Rope(tuple(1e4 ** (-pair / 64) for pair in range(64))))
    plan = fit_tables(make_plan(compose_policy([choice]), Layout((layer,), 1, "llama")), [{0: LayerSample(*[x] * 4)}])
    ledger = Ledger(plan)
    for group in plan.all_groups():
        ledger.record(group, x, store(plan, group, x))
    ledger.flush(torch.tensor([255]))
    assert f"{ledger.stored_bits_per_value:.2f}" == bits


def test_the_example_policy_covers_a_model():
    policy = build_policy(yaml.safe_load(blocks(POLICIES, "yaml")[0]))
    plan = make_plan(policy, Layout(tuple(Layer(index, 2, 64, 64, rope=Rope()) for index in range(4)), 4))
    assert len({stage.codec for _, stage in plan.stages()}) == 4


@pytest.mark.usefixtures("no_plots")
def test_the_example_experiment_runs_each_variant_at_each_point(cli):
    Path("experiments").mkdir()
    Path("experiments/mine.yaml").write_text(blocks((ROOT / "docs/reference/configuration.md").read_text(), "yaml")[0])
    small = "model=tiny", "data.window=192", "data.windows=1", "measures=[logits]"
    assert cli("+experiment=mine", *small, "out=run")[0] == 0
    labels = {f"{name} sink={sink}" for name in ("KIVI", "rotated 3-bit") for sink in (0, 4)}
    assert set(kvlab.load("run").summary["label"]) == labels


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
