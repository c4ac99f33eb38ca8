"""Keys and passwords are never written or printed, and are free to change."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmrl import GRPOConfig, RunError, UsageError
from llmrl.cli import main
from llmrl.redaction import HIDDEN, redacted, scrubbed
from tests.tiny import low_ids, make_trainer


def judge(completion_ids, trainer_state, api_key, url, headers):
    if trainer_state.global_step == 2:
        raise ConnectionError(f"{url} does not know {api_key}")
    return low_ids(completion_ids)


def test_no_file_or_message_holds_a_secret_and_a_new_one_resumes(tmp_path, model_folder, capsys):
    def trainer(mark, **options):
        args = {
            "api_key": f"{mark}-key",
            "url": f"https://me:{mark}-password@judge.example/v1?access_token={mark}-query",
            "headers": {"Authorization": f"Basic {mark}-header"},
        }
        return make_trainer(
            tmp_path,
            model=model_folder,
            rewards={"name": judge, "args": args},
            model_init_kwargs={"token": f"{mark}-token"},
            **{"report_to": "tensorboard", "save_steps": 1} | options,
        )

    trainer("OLDSECRET").train()
    messages = []
    for options, error in (({"seed": 1}, UsageError), ({"max_steps": 3}, RunError)):
        with pytest.raises(error) as raised:
            trainer("NEWSECRET", **options).train(True)
        messages.append(str(raised.value))
    assert main(["report", str(tmp_path)]) == 0
    assert main(["grpo", "--config", str(tmp_path / "config.yaml")]) == 2

    assert (tmp_path / "checkpoint-2").is_dir()
    printed = "".join([*messages, *capsys.readouterr()])
    assert "SECRET" not in printed and "which is never saved" in printed and "judge.example" in printed
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == []


def test_a_report_hides_what_format_1_saved(tmp_path):
    (tmp_path / "config.yaml").write_text("model_init_kwargs:\n  token: FORMAT1SECRET\n")
    assert main(["report", str(tmp_path)]) == 0
    assert "FORMAT1SECRET" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "name",
    [
        "token",
        "hf_token",
        "apiKey",
        "OPENAI_API_KEY",
        "x-api-key",
        "client_secret",
        "db_password",
        "auth",
        "api_keys",
        "openai_api_key_2",
    ],
)
def test_secrets_are_known_by_name(name):
    assert redacted([{"args": {name: "abcDEF123", "n": 1}}]) == [{"args": {name: HIDDEN, "n": 1}}]
    with pytest.raises(UsageError) as raised:
        GRPOConfig(model_init_kwargs=[{name: "abcDEF123"}])
    assert "abcDEF123" not in str(raised.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": "<|im_end|>", "token": True, "max_tokens": 9, "answer_key": "solution", "key": "final_answer"},
        {"system_prompt": "Write to me@example.com. The secret is patience; a token: one word.", "author": "Ann"},
        {"answer_key": "solution_v2", "system_prompt": "Password: swordfish", "note": 'As {"token": "cat"}'},
        {"url": "https://example.com/a@b?page=2", "model": "hf_models/task-specific-checkpoint-number-one"},
    ],
)
def test_other_settings_are_left_alone(settings):
    assert redacted(settings) == settings


@given(
    st.text("abcXYZ019-_", min_size=24, max_size=60).map("X".__add__),
    st.sampled_from(
        [
            "redis://:{}@host",
            "https://me:p@{}@host/path",
            "https://host/?a=1&api_key={}&b=2",
            "https://host/f?X-Amz-Signature={}",
            "Bearer {}",
            "Authorization: Basic {}",
            "host=db password={} user=me",
            "the key sk-{} is wrong",
            "Client(api_key='{}')",
            "line 3:\n  token: {}: x",
        ]
    ),
)
def test_secrets_are_found_in_text(secret, form):
    assert secret not in scrubbed(form.format(secret))
