import pytest
import torch

from llmrl.errors import UsageError
from tests.engines.test_engines import PROMPTS, generator_for, sample, sampler_error
from tests.tiny import make_model, make_session


@pytest.mark.parametrize(("family", "pads"), [("bloom", True), ("rwkv", False)])
def test_padding_is_tried_on_the_real_weights_of_a_sharded_policy(one_sharded_rank, family, pads):
    session = make_session(model=make_model(family))
    episodes = [*group for group in session.sample(PROMPTS[:2], num_generations=1, max_completion_length=2)]
    with session.sampling() as sampler:
        assert sampler.engine.pads == pads
    assert sampler_error(make_model(family), episodes) < 1e-4


def test_rwkv_keeps_its_weights_and_its_rows_apart():
    model, untouched = (make_model("rwkv", rescale_every=1) for _ in range(2))
    episodes = sample(generator_for(model), ["x"], max_completion_length=2)
    assert all(map(torch.equal, model.parameters(), untouched.parameters()))
    assert sampler_error(untouched, episodes) < 1e-3
    with pytest.raises(UsageError, match="Load it again"):
        generator_for(untouched)
