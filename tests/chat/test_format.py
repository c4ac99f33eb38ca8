import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from llmrl import UsageError
from llmrl.chat import ChatFormat
from llmrl.rewards import think_format_reward
from tests.tiny import BOS, END_OF_TURN, EOS, TEMPLATE, make_model, make_tokenizer

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ bos_token }}", "")])
@pytest.mark.parametrize("prompt", ["Hi", "<bos>u:Hi<|end|>a:", MESSAGES])
def test_exactly_one_bos(template, prompt):
    chat = ChatFormat(make_tokenizer(adds_bos=True, template=template))
    (ids,) = chat.encode([chat.render(prompt)])
    assert ids[0] == BOS and ids.count(BOS) == 1


def test_no_bos_where_the_tokenizer_adds_none():
    assert BOS not in ChatFormat(make_tokenizer()).encode(["Hi"])[0]


def test_stop_ids_join_tokenizer_model_and_template():
    assert ChatFormat(make_tokenizer()).stop_ids(make_model(stop_ids=[7])) == {EOS, 7, END_OF_TURN}


def test_a_final_assistant_message_is_continued():
    assert ChatFormat(make_tokenizer()).render([*MESSAGES, {"role": "assistant", "content": "So"}]).endswith("a:So")


def test_messages_need_a_template():
    with pytest.raises(UsageError, match="chat template"):
        ChatFormat(make_tokenizer(template=None)).render(MESSAGES)


@pytest.mark.parametrize(("prompt", "reply"), [("a:", "<think>hm</think>4"), ("a:<think>\n", "hm</think>4")])
def test_special_think_tags_reach_the_format_reward(prompt, reply):
    tokenizer = make_tokenizer()
    text = ChatFormat(tokenizer).decode(tokenizer(f"{reply}<pad><|end|>")["input_ids"])
    assert text == reply
    assert think_format_reward([text], rendered_prompts=[prompt]) == [1]


def test_a_continuation_keeps_its_leading_space():
    core = Tokenizer(models.WordLevel({"▁It": 0, "▁was": 1, "?": 2}, "?"))
    core.decoder = decoders.Metaspace()
    assert ChatFormat(PreTrainedTokenizerFast(tokenizer_object=core)).decode([1], after=[0]) == " was"
