import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
import yaml

from llmrl.cli import main
from tests.envs.test_agents import ROOMY, ask, user, varied
from tests.tiny import HELD_OUT, make_model, make_trainer, read_log
from tests.trainers.test_mixtures import GAME, mixture

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
ATTACK = "\"'><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"


class Page(HTMLParser):
    """A page as an ElementTree."""

    def __init__(self, html):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(html)
        self.root = self.builder.close()

    def handle_starttag(self, tag, attrs):
        if tag != "meta":
            self.builder.start(tag, dict(attrs))

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)

    def rows(self, section):
        rows = self.root.findall(f".//section[@id='{section}']//tr")
        return [[" ".join("".join(cell.itertext()).split()) for cell in row] for row in rows]

    def chart(self, title):
        [figure] = [figure for figure in self.root.iter("figure") if figure[0].text.strip() == title]
        return figure

    def plotted(self, title, shape="polyline"):
        """Each run's (step, value) pairs, read off the chart's own axes."""
        chart = self.chart(title)

        def axis(coordinate, anchor):
            ticks = chart.findall(f".//text[@text-anchor='{anchor}']")
            (a, low), *_, (b, high) = [(float(t.get(coordinate)), float(t.text.replace(",", ""))) for t in ticks]
            return lambda position: low + (float(position) - a) / (b - a) * (high - low)

        step, value = axis("x", "middle"), axis("y", "end")
        return {
            curve.find("title").text: [
                (round(step(x)), round(value(y), 2))
                for x, y in re.findall(r"(\S+),(\S+)", curve.find(shape).get("points"))
            ]
            for curve in chart.iter("g")
        }


def make_run(folder, config=None, **logs):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {"seed": 0}))
    for name, records in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def group(step, prompt="2 + 2?", content="4"):
    turns = [{"role": "assistant", "content": content}]
    completion = {"turns": turns, "reward": 1.0, "advantage": 0.7, "finish": "stop"}
    return {"step": step, "prompt": prompt, "completions": [completion]}


def report(*runs):
    assert main(["report", *map(str, runs)]) == 0
    return Page((runs[0] / "report.html").read_text(encoding="utf-8"))


def test_runs_are_overlaid_on_true_axes(tmp_path):
    first = [{"step": 1, "reward": 0.25, "kl": None}, {"step": 2}, {"step": 3, "reward": 0.75, "note": "text"}]
    second = [{"step": 1, "reward": -1, "mine": 5}, {"step": 2, "reward": float("nan"), "loss": float("inf")}]
    second = [each | {"updates": 1} for each in second]
    page = report(
        make_run(tmp_path / "a/run", {"seed": 0, "beta": 0}, metrics=first),
        make_run(tmp_path / "b/run", {"seed": 0, "beta": 0.1}, metrics=second),
    )
    assert page.plotted("reward") == {"a/run": [(1, 0.25), (3, 0.75)], "b/run": [(1, -1)]}
    assert page.plotted("mine") == {"b/run": [(1, 5)]}
    assert page.rows("curves")[1][:3] == ["updates", "\N{EN DASH}", "1"]
    assert "should rise" in page.chart("reward").find("p").text
    assert [caption.text.strip() for caption in page.root.iter("figcaption")] == ["reward", "loss", "mine"]
    assert page.chart("reward").find(".//span").text == "1 not finite"
    header = ["Setting", "a/run", "b/run"]
    assert page.rows("settings")[:3] == [header, ["beta", "0", "0.1"], header]


def test_a_flat_series_goes_in_the_table_although_tied_steps_lack_it(tmp_path):
    metrics = [{"step": 1, "approx_kl": 0.0}, {"step": 2}, {"step": 3, "approx_kl": 0.0}]
    page = report(make_run(tmp_path / "a", metrics=metrics))
    assert page.rows("curves")[1][:2] == ["approx_kl", "0"] and not [*page.root.iter("figure")]


def test_evaluations_show_their_interval(tmp_path):
    evaluations = [
        {"step": 0, "eval_reward": 0.2, "eval_reward_low": 0.1, "eval_reward_high": 0.3, "prompt_rewards": [0, 1]},
        {"step": 10, "eval_reward": 0.6, "eval_reward_low": None, "eval_pass@1": 0.5, "eval_pass@1_low": 0.4},
        {"step": 20, "eval_pass@1": 0.7},
    ]
    page = report(make_run(tmp_path / "a", evaluations=evaluations))
    assert page.plotted("eval_reward", "polygon") == {"a": [(0, 0.1), (10, 0.6), (10, 0.6), (0, 0.3)]}
    assert page.plotted("eval_pass@1", "polygon") == {"a": [(10, 0.4), (20, 0.7), (20, 0.7), (10, 0.5)]}
    assert page.rows("evaluations")[:2] == [
        ["Run", "Step", "95% interval", "eval_reward", "eval_pass@1"],
        ["a", "0", "0.1 to 0.3", "0.2", "\N{EN DASH}"],
    ]


def test_a_real_run_opens_with_before_and_after_its_warnings_and_replies(tmp_path):
    make_trainer(tmp_path, model=make_model(stop_ids=[1]), eval_dataset=HELD_OUT, max_steps=4).train()
    page, (before, after) = report(tmp_path), read_log(tmp_path, "evaluations")
    _, scores, header, *samples = page.rows("result")
    low, high = (after[f"eval_reward_{end}"] for end in ("low", "high"))
    assert scores[:2] == ["reward", "4"] and scores[2].startswith(f"{before['eval_reward']:.3g} (")
    assert scores[3] == f"{after['eval_reward']:.3g} ({low:.3g} to {high:.3g})"
    assert header[1:] == ["Before", "After"] and [row[0] for row in samples] == [row["prompt"] for row in HELD_OUT[::2]]
    opening = page.root.find(".//section[@id='result']")
    assert "Step 3, warning: Most replies" in opening.find(".//li").text
    assert [caption.text for caption in opening.iter("figcaption")] == ["reward"]
    assert not page.root.findall(".//section[@id='evaluations']//figure")
    assert "your own code" not in "".join(page.root.itertext())


def test_evaluations_that_cannot_be_compared_show_no_before(tmp_path):
    evaluations = [{"step": step, "eval_reward": 0.5, "samples": [group(step)]} for step in (0, 9)]
    rows = report(make_run(tmp_path / "a", evaluations=evaluations)).rows("result")
    assert rows[1:] == [["reward", "9", "\N{EN DASH}", "0.5", "\N{EN DASH}"]]


def test_time_is_summed_by_phase(tmp_path):
    metrics = [{"step": n, "step_time": 5, "time/rollout": 3, "time/update": 1.5, "time/sync": None} for n in (1, 2)]
    spent = dict(zip(*report(make_run(tmp_path / "a", metrics=metrics)).rows("time")))
    assert [spent[key] for key in ["Total", "rollout", "update", "sync", "other"]] == [
        "10 s",
        "6 s (60%)",
        "3 s (30%)",
        "0 s (0%)",
        "1 s (10%)",
    ]


def test_completions_show_scores_and_turns(tmp_path):
    record = group(3)
    call = {"function": {"name": "add", "arguments": {"é": True}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    record["completions"].append({"turns": turns, "reward": None, "advantage": None, "finish": "length"})
    record["completions"][0]["extras"] = {"judge": "Right."}
    assert report(make_run(tmp_path / "a", completions=[record])).rows("completions")[1:] == [
        ["1", "0.7", "stop", "4 judge: Right."],
        ["unscored", "\N{EN DASH}", "length", 'assistant calls add({"é": true}) tool 4'],
    ]


def test_each_reply_of_an_agent_is_shown_after_its_own_prompt(tmp_path, capsys):
    numbers = iter(range(99))

    async def agent(base_url, api_key):
        first = await ask(base_url, api_key, [user("Start.")])
        return varied(first, await ask(base_url, api_key, [user(f"Aside {next(numbers)}.")]))

    make_trainer(tmp_path, agent=agent, prompts_per_step=1, num_generations=3, **ROOMY).train()
    assert "The first prompt" not in capsys.readouterr().out
    page = report(tmp_path)
    assert page.root.find(".//section[@id='completions']/details/div").text == "<bos>u:Start.<|end|>a:"
    shown = [
        re.match(r"Branch 1 of 2 .*Branch 2 of 2 <bos>u:Aside (\d)", row[3]) for row in page.rows("completions")[1:]
    ]
    assert sorted(match[1] for match in shown) == ["0", "1", "2"]


def test_every_dataset_of_a_mixture_is_shown(tmp_path):
    datasets, names = mixture(**GAME), ["game", "sums", "words"]
    datasets["sums"]["eval_size"] = 8
    make_trainer(tmp_path, rows=datasets, max_steps=3, prompts_per_step=8, num_generations=2, eval_size=2).train()
    assert [each["dataset"] for each in read_log(tmp_path, "completions")] == names
    page = report(tmp_path)
    labels = [row[0] for row in page.rows("result")]
    assert labels[2:5] == ["game 2 prompts", "sums 8 prompts", "words 2 prompts"]
    assert [cell[0].text for cell in page.root.findall(".//table[@class='samples']/tr/td[1]")] == names
    charts = [caption.text for caption in page.root.findall(".//section[@id='result']//figcaption")]
    assert charts == ["reward", *(f"datasets/{name}/reward" for name in names)]


def test_the_groups_of_a_long_mixture_come_from_every_dataset(tmp_path):
    groups = [group(step) | {"dataset": "ab"[step % 2]} for step in range(47)]
    summaries = report(make_run(tmp_path / "a", completions=groups)).root.findall(".//details/summary[b]")
    assert sorted("".join(each.itertext()).split(" · ")[1] for each in summaries) == [*"a" * 12, *"b" * 12]


def test_staleness_stands_beside_the_time_and_an_unlogged_count_is_0(tmp_path):
    metrics = [{"step": n, "staleness": n - 1} for n in (1, 2, 3)]
    metrics[1]["rows_skipped"] = 2
    page = report(make_run(tmp_path / "a", {"max_staleness": 2}, metrics=metrics))
    time = page.root.find(".//section[@id='time']")
    assert "max_staleness 2" in time.find("p").text and time.find("div//figcaption").text == "staleness"
    assert page.plotted("rows_skipped") == {"a": [(1, 0), (2, 2), (3, 0)]}


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes(tmp_path):
    steps = range(1, 10_001)
    metrics = [{"step": step, "grad_norm": 100 if step == 7777 else 0} for step in steps]
    page = report(make_run(tmp_path / "a", metrics=metrics, completions=map(group, steps)))
    assert max(value for _, value in page.plotted("grad_norm", "polygon")["a"]) == 100
    shown = [title.text for title in page.root.iter("b")]
    assert (shown[0], shown[-1]) == ("Step 10000", "Step 1")
    assert (tmp_path / "a/report.html").stat().st_size < 100_000


@pytest.mark.parametrize("log", ["metrics", "evaluations", "completions"])
def test_only_the_last_line_may_be_torn(tmp_path, capsys, log):
    run = make_run(tmp_path / "a", **{log: [{**group(1), "score": 2}]})
    whole = (run / f"{log}.jsonl").read_bytes()
    expected = list(report(run).root.itertext())
    torn = '{"step": 2, "prompt": "é'.encode()[:-1]
    (run / f"{log}.jsonl").write_bytes(whole + torn)
    assert list(report(run).root.itertext()) == expected
    (run / f"{log}.jsonl").write_bytes(whole + torn + b"\n" + whole)
    assert main(["report", str(run)]) == 2
    assert f"{log}.jsonl, line 2" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "cause"), [(".", "it holds no config.yaml"), ("missing", "there is no such folder")])
def test_a_folder_that_is_not_a_run(tmp_path, capsys, name, cause):
    assert main(["report", str(tmp_path / name)]) == 2
    assert f"is not a run: {cause}" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_loads_nothing_heavy():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "llmrl", "report", "-h"], capture_output=True)
    assert b"--output" in run.stdout
    assert not re.search(rb"numpy|jinja2|matplotlib|torch", run.stderr)


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_markup_stays_text_in_a_browser(tmp_path):
    run = make_run(
        tmp_path / ATTACK,  # Its slash makes two folders, and a second run keeps both in the name.
        {ATTACK: ATTACK},
        metrics=[{"step": n, ATTACK: n, f"flat {ATTACK}": 1} for n in (1, 2)],
        evaluations=[
            {"step": n, f"eval_{ATTACK}": n, f"eval_datasets/{ATTACK}/reward": 1, "eval_reward_change": 0}
            | {"samples": [group(n, ATTACK, ATTACK)]}
            for n in range(3)
        ],
        events=[{"step": 1, "event": ATTACK, "text": ATTACK}],
        completions=[group(1, prompt=f"prompt {ATTACK}", content=f"reply {ATTACK}")],
    )
    path = tmp_path / "out/page.html"
    assert main(["report", str(run), str(make_run(tmp_path / "plain")), "-o", str(path)]) == 0
    # Escaping must be enough without the page's second guard. The added script shows that scripts do run.
    html, guards = re.subn(r"<meta http-equiv[^>]*>", "", path.read_text(encoding="utf-8"))
    assert guards == 1
    probe = "<script>document.body.id = document.compatMode; document.currentScript.remove()</script></body>"
    path.write_text(html.replace("</body>", probe), encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    page = Page(subprocess.run([*command, path.as_uri()], capture_output=True, timeout=60, check=True).stdout.decode())

    assert page.root.find("body").get("id") == "CSS1Compat"
    assert page.root.find("head/title").text == f"llmrl: {ATTACK}, plain"
    elements = list(page.root.iter())
    assert not [e for e in elements if e.tag in ("script", "img", "link") or {"src", "onerror"} & set(e.attrib)]
    assert {f"prompt {ATTACK}", f"reply {ATTACK}"} <= {element.text for element in page.root.iter("div")}
    assert page.plotted(ATTACK) == {ATTACK: [(1, 1), (2, 2)]}
    assert page.plotted(f"eval_{ATTACK}") == {ATTACK: [(0, 0), (1, 1), (2, 2)]}
