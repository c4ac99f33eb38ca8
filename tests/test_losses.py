import pytest
import torch

from llmrl.losses import clipped_surrogate, k3, kl_loss, sampler_correction, value_loss

RATIOS = [0.5, 1.0, 1.25, 2.0, 9.0]


@pytest.mark.parametrize(
    ("trust_region", "advantage", "slopes"),
    [
        ("clip", 1, [0.5, 1, 1.25, 0, 0]),
        ("clip", -1, [0, 1, 1.25, 2, 9]),
        ("dual_clip", -1, [0, 1, 1.25, 2, 0]),
        ("cispo", 1, [0.5, 1, 1.25, 2, 3]),
        ("none", -1, RATIOS),
    ],
)
def test_where_each_trust_region_lets_the_gradient_through(trust_region, advantage, slopes):
    logprobs = torch.tensor(RATIOS).log().requires_grad_()
    advantages = torch.full((5,), float(advantage))
    result = clipped_surrogate(logprobs, torch.zeros(5), advantages, trust_region=trust_region, epsilon_high=0.3)
    result.loss.sum().backward()
    assert (-logprobs.grad * advantage).tolist() == pytest.approx(slopes)
    assert (result.clipped_low | result.clipped_high).tolist() == [s != r for s, r in zip(slopes, RATIOS)]


@pytest.mark.parametrize("trust_region", ["clip", "dual_clip", "cispo", "none"])
@pytest.mark.parametrize("sequences", [None, torch.arange(4)])
def test_a_gap_of_100_stays_finite(trust_region, sequences):
    logprobs = torch.tensor([0.0, 0.0, -100.0, -100.0], requires_grad=True)
    other, advantages = -100 - logprobs.detach(), torch.tensor([1.0, -1.0, 1.0, -1.0])
    loss = clipped_surrogate(logprobs, other, advantages, trust_region=trust_region, sequences=sequences).loss
    loss = loss * sampler_correction(other, logprobs.detach(), 2.0) + kl_loss(logprobs, other, other)
    loss.sum().backward()
    assert loss.isfinite().all() and logprobs.grad.isfinite().all()


def test_kl_loss_has_the_gradient_of_the_right_kl():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([1.0, 0.5, -1.0]).log_softmax(0)

    def gradient(value):
        return torch.autograd.grad(value.sum(), logits, retain_graph=True)[0]

    exact, chance = gradient(policy.exp() * (policy - reference)), policy.detach().exp()
    assert torch.allclose(gradient(chance * kl_loss(policy, policy.detach(), reference)), exact, atol=1e-6)
    assert not torch.allclose(gradient(chance * k3(policy, reference)), exact, atol=1e-2)


def test_value_clipping_stops_only_moves_that_help():
    values = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    loss, clipped = value_loss(values, torch.zeros(3), torch.ones(3), clip=0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert values.grad.tolist() == pytest.approx([-0.9, 0, -1.5])
    assert clipped.tolist() == [False, True, False]
