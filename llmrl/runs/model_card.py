"""The README.md beside a trained model. It may be published, so it holds no secret and no folder's location."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from llmrl.redaction import PROMPT_TEXT
from llmrl.runs.settings_file import shareable

# Options that start so say where things go, and nothing about the model.
_LOCAL_OPTIONS = ("output_dir", "overwrite_", "save_", "report_to", "push_to_hub", "hub_", "vllm_")
_COLUMNS = {
    "Reward": "eval_reward",
    "95% from": "eval_reward_low",
    "to": "eval_reward_high",
    "KL to the teacher": "eval_teacher_kl",
    "Tokens a reply": "eval_completions/mean_length",
}


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, dict):
        # A prompt may start like a path, as /no_think does.
        return {name: item if name in PROMPT_TEXT else _without_folders(item) for name, item in value.items()}
    is_path = isinstance(value, str) and value.startswith(("/", "~/")) and value.count("/") > 1
    return Path(value).name if is_path else value


def _evaluation(evaluations: Sequence[Mapping[str, Any]]) -> list[str]:
    if not evaluations:
        return ["The run had no evaluation up to this step."]
    last = evaluations[-1]
    columns = {"Step": "step"} | {title: name for title, name in _COLUMNS.items() if last.get(name) is not None}
    rows = [
        [*columns],
        ["---"] * len(columns),
        *(
            ["" if each.get(name) is None else f"{round(each[name], 3)}" for name in columns.values()]
            for each in evaluations
        ),
    ]
    return [
        f"On {last['eval_prompts']} held-out prompts. Step 0 is before training.",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
    ]


def model_card(
    settings: Mapping[str, Any],
    method: str,
    step: int,
    evaluations: Sequence[Mapping[str, Any]],
    *,
    reads_pictures: bool,
) -> str:
    """`settings` are those of config.yaml, and `method` is GRPO or PPO."""
    plain = shareable(settings)
    shown = _without_folders(
        {name: value for name, value in plain.items() if not name.startswith(_LOCAL_OPTIONS) and value is not None}
    )
    base = shown.get("model") or "a model that was built in memory"
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not Path(base).exists()
    header: dict[str, Any] = {
        "tags": ["llmrl", method.lower(), *(["distillation"] if "teacher_model" in shown else [])]
    }
    header["pipeline_tag"] = "image-text-to-text" if reads_pictures else "text-generation"
    header |= {"base_model": base} if is_on_hub else {}
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# {plain['run_name'] or Path(plain['output_dir']).name}\n",
            f"Fine-tuned from {base} with {method} in llmrl, up to step {step}.\n",
            "## Evaluation\n",
            *_evaluation(evaluations),
            "\n## Settings\n",
            f"```yaml\n{yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)}```\n",
        ]
    )
