"""One self-contained HTML page about one or more runs. It holds no script and loads nothing."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import yaml
from matplotlib.ticker import MaxNLocator

from llmrl.errors import UsageError
from llmrl.redaction import redacted
from llmrl.reporting.display import call_text
from llmrl.reporting.meanings import meaning

Record = dict[str, Any]

_MAX_POINTS = 250
_MAX_GROUPS = 24
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8a5cc2")  # Mostly Okabe-Ito.
_FIRST_METRICS = (
    "reward",
    "reward_std",
    "frac_reward_zero_std",
    "teacher_kl",
    "entropy",
    "kl",
    "completions/mean_length",
)
_BOUNDS = ("_low", "_high")
_PHASES = ("rollout", "reward", "targets", "update", "sync")
_LOGGED_UNLESS_0 = ("rows_skipped", "rewards/retries", "updates_not_finite")
_DATASET_METRIC = re.compile(r"datasets/(?P<name>.*)/(?P<metric>[^/]*)")


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    config: Record
    metrics: list[Record]
    evaluations: list[Record]
    groups: list[Record]
    total_groups: int
    events: list[Record]

    @property
    def before_and_after(self) -> tuple[Record, Record]:
        """The first is empty if the last cannot be compared with it, as after a change of rewards."""
        first, last = (self.evaluations or [{}])[0], (self.evaluations or [{}])[-1]
        is_paired = first is not last and first.get("step") == 0 and "eval_reward_change" in last
        return first if is_paired else {}, last

    @property
    def scores(self) -> list[str]:
        """The names of the held-out rewards."""
        pattern, (_, last) = re.compile(r"eval_(datasets/.*/)?reward|eval_teacher_kl"), self.before_and_after
        return [name for name, value in last.items() if pattern.fullmatch(name) and _is_finite(value)]

    @property
    def samples(self) -> list[tuple[Record, Record]]:
        """The same held-out prompts, before and after."""
        return list(zip(*(each.get("samples", ()) for each in self.before_and_after)))


@dataclass(frozen=True)
class _Curve:
    run: _Run
    points: np.ndarray  # [points, 4]: step, value, and the lower and upper edge of its band


@dataclass(frozen=True, eq=False)
class _Chart:
    title: str
    meaning: str
    curves: list[_Curve]  # Steps and values are scaled to [0, 1], from the first tick to the last.
    x_ticks: list[str]
    y_ticks: list[str]
    non_finite: int

    @property
    def topic(self) -> str:
        """Its heading on the page; empty for the charts that every run has."""
        name = self.title.removeprefix("eval_")
        if match := _DATASET_METRIC.fullmatch(name):
            return f"Dataset {match['name']}"
        if name.startswith(("episodes/", "tools/")):
            return "Episodes and tools"
        return "Time" if name.startswith(("staleness", "step_time", "time/", "wait_time/")) else ""


def write_report(folders: Sequence[Path], output: Path) -> None:
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    # Runs are named by as much of their paths as tells them apart.
    root = os.path.commonpath([path.parent for path in paths])
    try:
        runs = [_read_run(path, os.path.relpath(path, root), n) for n, path in enumerate(paths)]
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_render(runs), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(str(error)) from error


def _read_run(folder: Path, name: str, index: int) -> _Run:
    # The first name is for a folder in which the user has a config.yaml of their own.
    settings = next(filter(Path.is_file, [folder / "llmrl_config.yaml", folder / "config.yaml"]), None)
    if settings is None:
        cause = "it holds no config.yaml" if folder.is_dir() else "there is no such folder"
        raise UsageError(f"{folder} is not a run: {cause}. Pass the output_dir of a training run.")
    try:
        config = yaml.safe_load(settings.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UsageError(f"{settings} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{folder} is not a run: its config.yaml holds no settings.")
    metrics = list(_records(folder / "metrics.jsonl"))
    zeros = {key: 0 for key in _LOGGED_UNLESS_0 if any(key in record for record in metrics)}
    # Two passes, because the completions of a long run need not fit in memory.
    datasets = [str(group.get("dataset")) for group in _records(folder / "completions.jsonl")]
    shown = _evenly_spaced(datasets)
    return _Run(
        name=name,
        colour=_COLOURS[index % len(_COLOURS)],
        config=redacted(config),  # Format 1 saved secrets.
        metrics=[zeros | record for record in metrics],
        evaluations=list(_records(folder / "evaluations.jsonl")),
        groups=[group for n, group in enumerate(_records(folder / "completions.jsonl")) if n in shown],
        total_groups=len(datasets),
        events=list(_records(folder / "events.jsonl")),
    )


def _evenly_spaced(datasets: list[str]) -> set[int]:
    """The places of the groups to show: as many of each dataset, from its latest back to its first."""
    latest_first = [np.flatnonzero(np.array(datasets) == name)[::-1] for name in {*datasets}]
    count = math.ceil(_MAX_GROUPS / max(len(latest_first), 1))
    return {int(own[round(index)]) for own in latest_first for index in np.linspace(0, len(own) - 1, count)}


def _records(path: Path) -> Iterator[Record]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                if not line.endswith(b"\n") or not any(rest.strip() for rest in file):
                    return  # The run was killed while writing this line, or is writing it now.
                record = None
            if not isinstance(record, dict) or not _is_finite(record.get("step")):
                raise UsageError(f'{path}, line {number}: expected a JSON object with a "step".')
            yield record


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _numeric_keys(logs: list[list[Record]], first: Sequence[str]) -> list[str]:
    keys = {key for log in logs for record in log for key, value in record.items() if isinstance(value, int | float)}
    return [key for key in first if key in keys] + sorted(keys - {"step", *first})


def _points(log: list[Record], key: str) -> np.ndarray:
    """Rows of step, value, low, high. Only held-out figures have intervals."""
    kept = [record for record in log if isinstance(record.get(key), int | float)]
    points = np.array([(record["step"], record[key]) for record in kept], float).reshape(-1, 2)[:, [0, 1, 1, 1]]
    if key.startswith("eval_"):
        for point, record in zip(points, kept):
            point[2:] = [record[key + end] if _is_finite(record.get(key + end)) else point[1] for end in _BOUNDS]
    return points


def _binned(points: np.ndarray) -> np.ndarray:
    """At most `_MAX_POINTS` means. The band spans each bin's extremes, so that a spike stays in sight."""
    starts = np.unique(np.linspace(0, len(points), _MAX_POINTS, endpoint=False).astype(int))
    means = np.add.reduceat(points[:, :2], starts) / np.diff(starts, append=len(points))[:, None]
    low, high = np.minimum.reduceat(points[:, 2], starts), np.maximum.reduceat(points[:, 3], starts)
    return np.column_stack([means, low, high])


def _ticks(values: np.ndarray, *, integer: bool) -> np.ndarray:
    """Round numbers that enclose the values."""
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    if math.isclose(low, high, rel_tol=1e-5):
        margin = 1 if integer else abs(high) / 2 or 1
        low, high = low - margin, high + margin
    return np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10], integer=integer).tick_values(low, high))


def _chart(key: str, runs: list[_Run], logs: list[list[Record]]) -> _Chart:
    series, non_finite = [], 0
    for run, log in zip(runs, logs):
        points = _points(log, key)
        finite = points[np.isfinite(points[:, 1])]
        non_finite += len(points) - len(finite)
        if len(finite):
            series.append((run, _binned(finite)))
    everything = np.concatenate([points for _, points in series] or [np.empty((0, 4))])
    x, y = _ticks(everything[:, 0], integer=True), _ticks(everything[:, 1:], integer=False)
    origin, size = np.array([x[0], *[y[0]] * 3]), np.array([np.ptp(x), *[np.ptp(y)] * 3])
    curves = [_Curve(run, (points - origin) / size) for run, points in series]
    return _Chart(key, meaning(key), curves, [f"{tick:,.0f}" for tick in x], [f"{tick:g}" for tick in y], non_finite)


def _flat_values(key: str, logs: list[list[Record]]) -> list[float | None] | None:
    """Each run's value, if none has more than one. Steps may lack it, as those in which every group ties do."""
    flat: list[float | None] = []
    for log in logs:
        given = [record[key] for record in log if record.get(key) is not None]
        # A chart shows when a lone value came.
        if len(given) == 1 < len(log) or not all(_is_finite(value) and value == given[0] for value in given):
            return None
        flat.append(given[0] if given else None)
    return flat


def _time_spent(run: _Run) -> dict[str, float]:
    """Seconds in each phase over the whole run. What a step spent outside its phases is "other"."""
    seconds = dict.fromkeys([*_PHASES, "other"], 0.0)
    for record in run.metrics:
        parts = {phase: record[f"time/{phase}"] for phase in _PHASES if _is_finite(record.get(f"time/{phase}"))}
        if _is_finite(record.get("step_time")):
            parts["other"] = max(0.0, record["step_time"] - sum(parts.values()))
        for phase, spent in parts.items():
            seconds[phase] += spent
    return seconds


def _figure(value: Any, digits: int = 4) -> str:
    if not isinstance(value, int | float):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{digits}g}"


def _setting(value: Any) -> str:
    is_nested = isinstance(value, dict) and value
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True).strip() if is_nested else str(value)


def _branches(completion: Record, group: Record) -> list[Record]:
    """Each conversation's prompt and turns. Only an agent has more than one."""
    last = {"prompt": completion.get("prompt", group.get("prompt")), "turns": completion.get("turns", ())}
    return [*completion.get("earlier_branches", ()), last]


def _shared_prompt(*groups: Record) -> str:
    """The one that most of their conversations start from."""
    branches = (_branches(completion, group) for group in groups for completion in group.get("completions", ()))
    counts = Counter(str(branch["prompt"]) for own in branches for branch in own)
    return max(counts, key=counts.__getitem__, default="")


def _render(runs: list[_Run]) -> str:
    metrics, evaluations = [run.metrics for run in runs], [run.evaluations for run in runs]
    logged = _numeric_keys(evaluations, ["eval_reward"])
    bounds = {key + end for key in logged for end in _BOUNDS}
    eval_keys = [key for key in logged if key not in bounds]
    settings = {key: [_setting(run.config.get(key, "")) for run in runs] for each in runs for key in each.config}
    flat = {key: _flat_values(key, metrics) for key in _numeric_keys(metrics, _FIRST_METRICS)}
    # The page opens with these, flat or not.
    progress = [key for key in flat if key in ("reward", "teacher_kl")][:1]
    by_dataset = [key for key in flat if (match := _DATASET_METRIC.fullmatch(key)) and match["metric"] == "reward"]
    flat = {key: values for key, values in flat.items() if key not in (*progress, *by_dataset)}
    # Two points are a before and an after, which read better as figures.
    has_eval_curves = max(map(len, evaluations)) > 2
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": _figure, "meaning": meaning, "call_text": call_text}
    environment.globals |= {"branches": _branches, "shared_prompt": _shared_prompt}
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        progress=[_chart(key, runs, metrics) for key in progress],
        by_dataset=[_chart(key, runs, metrics) for key in by_dataset],
        charts=[_chart(key, runs, metrics) for key, values in flat.items() if not values],
        flat={key: values for key, values in flat.items() if values},
        max_points=_MAX_POINTS,
        eval_keys=eval_keys,
        eval_charts=[
            _chart(key, runs, evaluations)
            for key in eval_keys
            if has_eval_curves and not _flat_values(key, evaluations)
        ],
        times=[_time_spent(run) for run in runs],
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
    )
