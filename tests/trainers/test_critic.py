"""The value head's scale comes from the run's own data."""

from statistics import fmean

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from llmrl import Target
from tests.tiny import make_model, make_session, read_log, spied_run


def dna_tokenizer():
    core = Tokenizer(models.WordLevel({token: n for n, token in enumerate(["<unk>", "<eos>", *"ACGT"])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>")


@pytest.mark.parametrize("critic", ["shared", "separate"])
@pytest.mark.long
def test_ppo_learns_on_a_vocabulary_without_english(tmp_path, critic, capsys):
    def share_of_g(texts):
        return [text.count("G") / 6 for text in texts]

    model = make_model(vocab_size=6, stop_ids=[1], initializer_range=0.1, pad_token_id=None)
    options = {"max_steps": 20, "num_generations": 8, "max_completion_length": 6, "learning_rate": 3e-3}
    rows = [{"prompt": "A C"}, {"prompt": "T T A"}]
    spied_run(
        tmp_path, "ppo", model=model, tokenizer=dna_tokenizer(), rewards=share_of_g, rows=rows, critic=critic, **options
    )
    log = read_log(tmp_path)
    assert max(step["value_loss"] for step in log) < 1
    assert fmean(step["reward"] for step in log[-3:]) > 0.8
    assert "critic predicts" not in capsys.readouterr().out


def test_a_first_step_with_one_state_does_not_blow_up_later_values():
    session = make_session("ppo", learning_rate=0.0)
    (first,) = session.sample(["a"], max_completion_length=1)
    session.forward_backward([Target(episode, 0.0, returns=1.0) for episode in first])
    session.optim_step()
    (later,) = session.sample(["Something else"])
    assert 0 < torch.cat([each.values for each in session.measure(later)]).abs().max() < 0.5


def test_a_critic_far_worse_than_a_constant_is_reported(tmp_path, capsys):
    spied_run(tmp_path, "ppo", max_steps=6, value_head_learning_rate=5.0)
    assert capsys.readouterr().out.count("far worse than a constant") == 1
