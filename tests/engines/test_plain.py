import pytest

from tests.engines.test_engines import PROMPTS, sampler_error
from tests.tiny import make_model, make_session


@pytest.mark.parametrize(("family", "pads"), [("bloom", True), ("rwkv", False)])
def test_padding_is_tried_on_the_real_weights_of_a_sharded_policy(one_sharded_rank, family, pads):
    session = make_session(model=make_model(family))
    episodes = [*group for group in session.sample(PROMPTS[:2], num_generations=1, max_completion_length=2)]
    assert session.sampler.engine.pads == pads
    assert sampler_error(make_model(family), episodes) < 1e-4
