"""Model cards, and uploads to a stand-in for the hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trl
import yaml
from huggingface_hub import constants

from llmrl import GRPOConfig, GRPOTrainer, RunError, UsageError
from llmrl.runs.hub import Repository
from tests.tiny import HELD_OUT, ROWS, low_ids, make_trainer, read_log, spied_run

TOKEN = "open-sesame-please"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, [{"type": "file", "path": path, "size": 1, "oid": "abc"} for path in self.server.files])

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        status, answer = 200, {}
        hub.keys.add(self.headers["Authorization"])
        if hub.refused and hub.refused in self.path:
            status, answer = 400, {"error": f"No, {self.headers['Authorization'].split()[-1]}"}
        elif self.path == "/api/repos/create":
            hub.created = json.loads(body)
            answer = {"url": f"{constants.ENDPOINT}/me/{hub.created['name']}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {
                "files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]
            }
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {each["path"]: base64.b64decode(each["content"]) for each in files}
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            answer = {"commitUrl": f"{constants.ENDPOINT}/{name}/commit/abc", "commitOid": "abc"}
        self.reply(status, answer)

    def reply(self, status, answer):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.keys, server.refused = {}, set(), None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_" + "a" * 30)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def test_the_final_model_is_pushed_with_its_card(tmp_path, hub, model_folder):
    options = {"eval_dataset": HELD_OUT, "push_to_hub": True, "run_name": "Tiny one", "adam_beta2": 0.95}
    trainer, _ = spied_run(tmp_path / "tiny", model=model_folder, **options)
    assert (hub.created["name"], hub.created["visibility"], trainer.hub_model_id) == ("tiny", "private", "me/tiny")
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "tiny/final").iterdir()}
    card = hub.files["README.md"].decode()
    settings = yaml.safe_load(card.partition("```yaml")[2].partition("```")[0])
    assert "# Tiny one" in card and (settings["adam_beta2"], settings["reward_funcs"]) == (0.95, "tests.tiny:low_ids")
    for each in read_log(tmp_path / "tiny", "evaluations"):
        assert f"| {each['step']} | {round(each['eval_reward'], 3)} |" in card
    assert str(tmp_path.parent) not in card and "pipeline_tag: text-generation" in card


def test_trls_token_reaches_the_hub_and_nothing_else(tmp_path, hub, model_folder, capsys):
    own = {"hub_token": TOKEN, "hub_model_id": "me/mine", "max_steps": 1, "max_completion_length": 2}
    own["model_init_kwargs"] = {"token": TOKEN}
    trainer = GRPOTrainer(model_folder, low_ids, trl.GRPOConfig(str(tmp_path), use_cpu=True, **own), ROWS)
    trainer.train()
    assert not hub.keys
    assert "/me/mine/commit/" in trainer.push_to_hub(dataset_name="me/sayings")
    assert hub.keys == {f"Bearer {TOKEN}"} and b"me/sayings" in hub.files["README.md"]
    hub.refused = "/commit/"
    with pytest.raises(RunError, match="The model is safe") as caught:
        trainer.push_to_hub()
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN.encode() not in written and TOKEN not in str(caught.value) + "".join(capsys.readouterr())


def test_a_model_in_parts_replaces_an_earlier_one_in_a_single_file(tmp_path, hub):
    hub.files = {"model.safetensors": b"old", "notes.txt": b"mine"}
    for name in ("model-00001-of-00001.safetensors", "model.safetensors.index.json"):
        (tmp_path / name).write_text("{}")
    Repository(GRPOConfig(hub_model_id="me/tiny"), None).upload(tmp_path, "Again")
    assert hub.files.keys() == {"notes.txt", *(path.name for path in tmp_path.iterdir())}


def test_a_refused_repository_stops_the_run_before_it_trains(tmp_path, hub):
    hub.refused = "/create"
    with pytest.raises(UsageError, match="hf auth login"):
        make_trainer(tmp_path, push_to_hub=True).train()
    assert not list(tmp_path.iterdir())


def test_an_edited_card_is_kept(tmp_path):
    trainer, _ = spied_run(tmp_path / "run")
    trainer.save_model(tmp_path / "own")
    for folder in ("own", "run/final"):
        (tmp_path / folder / "README.md").write_text("Mine")
    trainer.save_model(tmp_path / "own")
    trainer.save_model()
    assert (tmp_path / "own/README.md").read_text() == (tmp_path / "run/final/README.md.kept").read_text() == "Mine"


def test_a_card_takes_no_prompt_for_a_path(tmp_path):
    prompt = "/no_think Reply in <answer></answer> tags."
    make_trainer(tmp_path, system_prompt=prompt).train()
    assert prompt in (tmp_path / "final/README.md").read_text()
