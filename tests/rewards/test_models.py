import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from llmrl import RewardModel, UsageError
from llmrl.references import resolve
from tests.engines.test_engines import forwarded_tokens
from tests.tiny import make_classifier, make_model, make_tokenizer, read_log, save

PROMPTS, REPLIES = ["Hi", "A longer prompt", "Mid"], [" there and back again", "!", "<eos>"]
LABELS = {"num_labels": 2, "id2label": {0: "BAD", 1: "GOOD"}}


def own_logits(model, tokenizer, text):
    return model(torch.tensor([tokenizer(text)["input_ids"]])).logits[0]


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize(("family", "pad"), [("llama", 0), ("llama", 1), ("gpt2", None), ("bert", 0)])
def test_scores_are_the_models_own_alone_or_in_a_batch(family, pad, budget):
    model, tokenizer = make_classifier(family, pad_token_id=pad), make_tokenizer(adds_bos=True)
    ending = "" if family == "bert" else "<eos>"
    texts = [(prompt + reply).removesuffix(ending) + ending for prompt, reply in zip(PROMPTS, REPLIES)]
    expected = [own_logits(model, tokenizer, text).item() for text in texts]
    assert RewardModel(model, tokenizer, max_tokens_per_batch=budget)(PROMPTS, REPLIES) == pytest.approx(
        expected, abs=1e-4
    )
    assert model.config.pad_token_id == pad


def test_under_longrope_a_long_reply_changes_no_other_score():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = make_classifier(rope_parameters=rope | {"original_max_position_embeddings": 20})
    reward = RewardModel(model, make_tokenizer())
    assert reward(PROMPTS, REPLIES)[1] == pytest.approx(reward(PROMPTS[1:2], REPLIES[1:2])[0], abs=1e-6)


def test_a_last_token_that_also_pads_draws_no_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr("transformers.modeling_utils.logger.warning_once", warnings.append)
    model = make_classifier("gpt2", pad_token_id=1)
    RewardModel(model, make_tokenizer())(PROMPTS, REPLIES)
    assert not warnings
    own_logits(model, make_tokenizer(), "Hi<eos>")
    assert warnings


def test_a_decoder_reads_a_prompt_once_for_all_its_replies():
    model = make_classifier()
    counts = forwarded_tokens(model)
    judge = RewardModel(model, make_tokenizer(), append_eos=False)
    counts.clear()
    judge(["x" * 50] * 3, ["1", "22", "333"])
    assert counts == [50 + 6]


def test_a_decoder_that_scores_in_its_own_way_is_left_to_it():
    model, tokenizer = make_classifier(), make_tokenizer()
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=3 - output.logits))
    expected = own_logits(model, tokenizer, "xy<eos>").item()
    assert RewardModel(model, tokenizer)(["x"], ["y"]) == pytest.approx([expected])


def test_chats_go_through_its_own_template():
    model = make_classifier()
    tokenizer = make_tokenizer(template="{% for m in messages %}[{{ m.content }}]{% endfor %}")
    scores = RewardModel(model, tokenizer)(
        [[{"role": "user", "content": "Q"}]], [[{"role": "assistant", "content": "A"}]]
    )
    assert scores == pytest.approx([own_logits(model, tokenizer, "[Q][A]").item()], abs=1e-5)


def test_choice_of_label():
    model, tokenizer = make_classifier("bert", **LABELS), make_tokenizer()
    logits = own_logits(model, tokenizer, "xy")
    assert RewardModel(model, tokenizer, label="good")(["x"], ["y"]) == pytest.approx([logits.softmax(0)[1].item()])
    assert RewardModel(model, tokenizer, label=0, output="logit")(["x"], ["y"]) == pytest.approx([logits[0].item()])
    with pytest.raises(UsageError, match="BAD, GOOD"):
        RewardModel(model, tokenizer)


def test_an_adapter_with_its_head(tmp_path, model_folder):
    from transformers import AutoModelForSequenceClassification

    base = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    expected = own_logits(model, make_tokenizer(), "xy<eos>").item()
    assert RewardModel(save(model, tmp_path), precision="fp32")(["x"], ["y"]) == pytest.approx([expected], abs=1e-4)


def test_a_model_without_a_trained_head_is_refused(model_folder):
    with pytest.raises(UsageError, match="no trained classification head"):
        RewardModel(model_folder)
    with pytest.raises(UsageError, match="sequence classifier"):
        RewardModel(make_model(), make_tokenizer())


def test_text_past_its_context_is_not_cut():
    with pytest.raises(UsageError, match="context of 512"):
        RewardModel(make_classifier(), make_tokenizer())(["x" * 600], ["y"])


@pytest.mark.parametrize("as_chat", [False, True])
def test_from_pairs_through_trl_to_ppo(tmp_path, model_folder, as_chat):
    def field(role, text):
        return [{"role": role, "content": text}] if as_chat else text

    pairs = [
        {
            "prompt": field("user", f"Say {n}"),
            "chosen": field("assistant", " yes" * n),
            "rejected": field("assistant", " no"),
        }
        for n in range(1, 5)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    recipe = resolve("recipes/preferences_to_ppo.py:main")
    peer = recipe(model_folder, tmp_path / "pairs.jsonl", tmp_path, max_steps=1, max_completion_length=8)

    inputs = peer.data_collator(list(peer.train_dataset))
    expected = peer.model.eval()(inputs["input_ids"], inputs["attention_mask"]).logits.flatten().tolist()
    replies = [pair[side] for side in ("chosen", "rejected") for pair in pairs]
    scores = RewardModel(tmp_path / "reward_model", precision="fp32")([pair["prompt"] for pair in pairs] * 2, replies)
    assert scores == pytest.approx(expected, abs=1e-4)
    assert read_log(tmp_path / "ppo")[0]["updates"] == 1


def test_a_continued_assistant_message_is_scored_as_one():
    judge, question = RewardModel(make_classifier(), make_tokenizer()), {"role": "user", "content": "Q"}
    start, rest, whole = ({"role": "assistant", "content": text} for text in ("So", " yes", "So yes"))
    assert judge([[question, start]], [[rest]]) == judge([[question]], [[whole]])
