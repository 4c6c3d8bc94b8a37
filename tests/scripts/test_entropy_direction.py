"""At its default ξ, each method must move entropy in its documented direction."""

from functools import cache

import pytest
import torch
from case_selection import mark_exhaustive_except
from training_support import ram

from decentralised_ppo.games import Seat
from decentralised_ppo.training import Hardware, gumbel

# gini_neg is only a term in the loss, so its direction is the same at any ξ. On 18 actions, its default is lost in the noise.
EMBRACING, SHUNNING = ["shannon", "ade", "reco"], ["ade_neg", "reco_neg", "gini_neg --xi 0.03"]
FLAGS = "--recipe source --no-cuda --no-cpu-graphs --precision float32 --threads 1 --actor-size 2 --critic-size 2"
SIZES = "--frame-stack 1 --num-envs 32 --num-steps 128 --bptt-steps 128"


@cache
def measure_entropy(flags, actions, sharpness):
    """The entropy of an agent that sees nothing and is paid noise. Every method meets the same random numbers."""
    args = ram.parse_args(f"{FLAGS} {SIZES} --regulariser {flags}".split())
    agent = ram.Agent(args, Seat(0, "agent", (1,), torch.float32, actions, None), Hardware(args), take_turns=False)
    buffer, logits, generator = agent.buffer, agent.actor.head.bias.data, torch.Generator().manual_seed(0)
    agent.actor.requires_grad_(False).head.bias.requires_grad_()
    agent.actor_parameters = [agent.actor.head.bias]
    agent.parameters = agent.actor_parameters + agent.critic_parameters
    logits[:] = torch.linspace(0, sharpness, actions)
    buffer.present[:] = buffer.policy_loss_mask[:] = 1
    for _ in range(2):
        buffer.logits[:] = logits
        buffer.actions[:] = (logits + gumbel(buffer.logits.shape, generator)).argmax(-1)
        buffer.rewards.normal_(generator=generator)
        agent.update(0.01)
    return torch.distributions.Categorical(logits=logits).entropy().item()


def measure_entropy_change(flags, actions):
    """From base's entropy, summed over a nearly uniform start and a sharp one. Shannon's is too slight for the first alone."""
    return sum(
        measure_entropy(flags, actions, sharpness) - measure_entropy("base", actions, sharpness) for sharpness in (2, 12)
    )


@pytest.mark.parametrize("actions", mark_exhaustive_except([5, 6, 18], 5))
@pytest.mark.slow
def test_each_method_moves_entropy_in_its_documented_direction(actions):
    assert [name for name in EMBRACING if measure_entropy_change(name, actions) > 0] == EMBRACING
    assert [name for name in SHUNNING if measure_entropy_change(name, actions) < 0] == SHUNNING


@pytest.mark.slow
def test_under_the_first_reading_ades_loss_lowers_a_high_entropy():
    assert measure_entropy("ade --reading 1 --no-shift-logprobs", 18, 2) < measure_entropy("base", 18, 2)
