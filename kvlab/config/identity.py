"""A job's label and method, from its settings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvlab.config.compose import POLICY_KEYS, POLICY_PARTS, Composed
from kvlab.config.interpolation import leaves
from kvlab.config.jobs import runner_class
from kvlab.config.overrides import Setting
from kvlab.jobs.identity import Identity
from kvlab.results.labels import LabelParts
from kvlab.results.methods import method_in_name, sets_method


def identify(composed: Composed, settings: Sequence[Setting], variant: str, varying: set[str]) -> Identity:
    """`variant` is the name of the job's variant, or empty. The label shows the `varying` keys."""
    config, runner = composed.config, str(composed.config["runner"])
    has_policy = "policy" in runner_class(runner).uses
    settings = [_resolved(setting, composed) for setting in settings]
    overrides = {setting.key: setting.text.lstrip("+") for setting in settings}
    if variant:
        swept = [setting for setting in settings if setting.key in varying]
        words = (setting.text.removeprefix("mode.").removeprefix("policy.") for setting in swept)
        parts: LabelParts = [("", variant), *zip((overrides[setting.key] for setting in swept), words, strict=True)]
    else:
        parts = _default_label(composed, settings, varying, has_policy)

    # A runner that measures a policy is no part of the method. Any other, such as the search, is itself the method.
    of_runner = [text for key, text in overrides.items() if has_policy and key.startswith(f"{runner}.")]
    dropped = {f"runner={runner}", *of_runner, *(text for key, text in overrides.items() if not sets_method(key))}
    method = " ".join(word if text else method_in_name(word) for text, word in parts if text not in dropped)
    if label := str(config.get("label") or ""):  # as in a sweep's `command`, it may hold the words of a default label
        method = method_in_name(label, [word for text, word in parts if text in dropped] + of_runner)
        parts = [("", label)]
    given = str(config.get("method") or "").strip()
    calibration = tuple(sorted(text for key, text in overrides.items() if key.startswith("calibration.")))
    return Identity(parts, given or method, calibration, label_given=bool(label), method_given=bool(given))


def _resolved(setting: Setting, composed: Composed) -> Setting:
    """The setting with the value that its `${...}` stands for. A reference to the environment stays as it is."""
    if "${" in setting.text:
        for place, value in leaves(composed.public):
            if ".".join(map(str, place)) == setting.key:
                return replace(setting, text=f"{setting.key}={value}")
    return setting


def _default_label(composed: Composed, settings: Sequence[Setting], varying: set[str], has_policy: bool) -> LabelParts:
    """The runner, the policy or mode, the overrides that change those or that are swept, then evict and select."""
    choices, runner = composed.choices, str(composed.config["runner"])
    parts, server = [("", runner)], composed.config.get("server")
    if has_policy and isinstance(server, dict) and server.get("url"):
        parts = [(f"runner={runner}", runner), ("", "server")]
    elif has_policy:
        names = [composed.config["policy"].get("name", choices["policy"])] if choices["policy"] != "uniform" else []
        if composed.uses_mode:
            names.append(Path(choices["mode"]).name if ":" in choices["mode"] else choices["mode"])
        parts = [(f"runner={runner}", runner)] if runner != "evaluate" else []
        if isinstance(server, dict) and server.get("launch"):
            names.append("server")
        parts.append(("", " ".join(map(str, names)) or "uniform"))
    last = {part: [(f"{part}={choices[part]}", choices[part])] if choices[part] else [] for part in POLICY_PARTS}
    for setting in settings:
        override, (group, _, key) = setting.text.lstrip("+"), setting.key.partition(".")
        sweeps_codecs = setting.key == "policy.path" and setting.key in varying and not composed.policy_file
        if group in ("mode", "policy", runner) and key and (key != "path" or sweeps_codecs):
            parts.append((override, override.removeprefix(f"{group}.")))
        elif group in last and key:
            last[group].append((override, setting.text.removeprefix(f"{group}.")))
        elif setting.key in varying and group not in POLICY_KEYS:
            parts.append((override, setting.text))
    return parts + [word for words in last.values() for word in words] if has_policy else parts
