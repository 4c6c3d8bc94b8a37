"""The regularisers, Ω, the ablations and GAE, against values worked by hand."""

import itertools
import math

import pandas as pd
import pytest
import torch
from case_selection import mark_exhaustive_except
from torch.testing import assert_close
from training_support import collect_advantages, open_team, ram, train

from decentralised_ppo.training import gumbel, to_floats

# With p = (1/2, 1/4, 1/4): H = 1.5 ln 2 = 1.0397208, Σp² = 0.375, and for p_d = 1/4, −(ln p_d + 1) / H = 0.3715366.
LOG_P = torch.tensor([0.5, 0.25, 0.25]).log()
SIZES = [0.001, 0.005, 0.01, 0.05, 0.1, 0.15, 0.2, 0.25]
GRID = [*itertools.product(["shannon", "ade"], SIZES, [math.inf])]
GRID += itertools.product(["ade_neg", "reco", "reco_neg"], [0.001, 0.01, 0.05, 0.1], [20, 2])


def update_agent(agent, learning_rate):
    return to_floats([agent.update(learning_rate)])[0]


@pytest.mark.parametrize(
    ("flags", "action", "expected"),
    [
        ("base", 1, 0),
        ("shannon", 1, -0.001 * (1.0397208 - 0.17)),
        ("ade", 1, -0.005 * (0.3715366 - 0.17)),
        ("ade", 0, -0.005 * (-0.2951300 - 0.17)),
        ("ade_neg", 1, 0.01 * (0.3715366 - 0.17)),
        ("ade_neg --kappa 0.2", 0, 0.01 * (-0.2 - 0.17)),
        ("reco", 1, 0.001 * (1.5 - 0.17)),
        ("reco_neg", 0, -0.001 * (0.75 - 0.17)),
        ("reco_neg --xi 0.1 --kappa 1", 1, -0.1 * (1 - 0.17)),  # the clip comes before ζ₀ and ξ
    ],
)
def test_xi_zeta(flags, action, expected):
    with open_team(f"--regulariser {flags}") as team:
        value = team.agents[0].compute_xi_zeta(LOG_P, LOG_P[action])
    assert value.item() == pytest.approx(expected, rel=1e-5)


def make_fixed_agent(flags):
    """Return an agent whose policy is LOG_P. In its rollout, environment 0 takes action 0 and the others action 1."""
    with open_team(f"--env-id toy_envs --adapter-rules 1 --regulariser reco_neg --xi 0.1 {flags}") as team:
        agent = team.agents[0]
        agent.actor.head.weight.data[:], agent.actor.head.bias.data[:] = 0, LOG_P
        collect_advantages(team)
    agent.buffer.actions[:] = torch.tensor([0, 1, 1, 1])
    return agent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "zeta_0", "shifted", "in_loss", "carried"),
    [
        ("", -0.17, 1, 1, 1),
        ("--base-zeta 0", 0, 1, 1, 1),
        ("--no-carry-omega", -0.17, 1, 1, 0),
        ("--no-entropy-loss", -0.17, 1, 0, 1),
        ("--no-shift-logprobs", -0.17, 0, 1, 1),
    ],
    ids=["All", "BZ", "CLR", "EB", "SR"],
)
@pytest.mark.parametrize("reading", [1, 2])
def test_omega_under_each_ablation(reading, flags, zeta_0, shifted, in_loss, carried):
    agent = make_fixed_agent(f"--num-minibatches 1 --reading {reading} {flags}")
    per_step = -0.1 * (torch.tensor([0.75, 1.5, 1.5, 1.5]) + zeta_0)
    steps = torch.arange(1, 33) if reading == 1 else torch.ones(32)  # it adds up straight through the episode ends
    omega = steps[:, None] * per_step
    for start in (0, carried * per_step.mean()):
        metrics = update_agent(agent, 0.0)
        assert_close(agent.buffer.shift, shifted * (start + omega))
        assert metrics["omega"] == pytest.approx((start + omega).mean().item(), rel=1e-5)
        assert metrics["regulariser_loss"] == pytest.approx(in_loss * per_step.mean().item(), rel=1e-5)
        assert metrics["clipfrac"] == pytest.approx(shifted * ((start + omega) < -math.log(1.1)).float().mean().item())
        assert metrics["unshifted_clipfrac"] == 0 and abs(metrics["approx_kl"]) < 1e-6
        assert metrics["entropy"] == pytest.approx(1.0397208)


@pytest.mark.slow
def test_the_shift_is_bounded_but_omega_is_not():
    # Ω falls by 0.58 a step in environment 0, and by 1.33 in the others, where it is past −20 from the 16th step.
    agent = make_fixed_agent("--xi 1 --reading 1")
    metrics = update_agent(agent, 0.0)
    assert_close(agent.buffer.shift[-1], torch.tensor([-0.58 * 32, -20, -20, -20]))
    assert metrics["at_bound"] == 3 * 17 / 128
    assert metrics["omega"] == pytest.approx(-16.5 * (0.58 + 3 * 1.33) / 4)


@pytest.mark.slow
def test_without_the_bound_the_ratio_overflows():
    agent = make_fixed_agent("--xi 3 --reading 1 --no-bound-omega")
    metrics = update_agent(agent, 0.0)
    assert_close(agent.buffer.shift[-1], -3 * 32 * torch.tensor([0.58, 1.33, 1.33, 1.33]))
    assert not math.isfinite(metrics["policy_loss"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shannon", [0.8697208] * 2),
        ("ade", [-0.4651300, 0.2015366]),
        ("ade_neg", [0.4651300, -0.2015366]),
        ("reco", [0.58, 1.33]),
    ],
)
@pytest.mark.slow
def test_a_method_that_embraces_entropy_adds_its_zeta_and_one_that_shuns_it_subtracts(name, expected):
    agent = make_fixed_agent(f"--regulariser {name}")
    agent.shift_logprobs()
    assert_close(agent.buffer.shift[:, :2], 0.1 * torch.tensor(expected).expand(32, 2))


@pytest.mark.slow
def test_the_gradient_of_ades_loss_is_that_of_log_entropy():
    agent = make_fixed_agent("--regulariser ade --ent-coef 0 --no-norm-adv")
    agent.buffer.advantages[:] = 0
    batch = ram.Minibatch(agent.args, torch.arange(4))
    agent.compute_actor_loss(batch, batch.select(agent.buffer.obs), batch.select(agent.buffer.keep))[0].backward()
    # ∂H/∂logit = −p (ln p + H), which is −0.1732868 for p = 1/2 and 0.0866434 for p = 1/4.
    assert_close(agent.actor.head.bias.grad, -0.1 * torch.tensor([-0.1732868, 0.0866434, 0.0866434]) / 1.0397208)


def test_gini_is_the_chance_that_two_draws_differ():
    assert ram.compute_gini(LOG_P, LOG_P[0]).item() == pytest.approx(0.625)


@pytest.mark.parametrize(("entropy", "expected"), [(1.6, 0.1), (0.88, 0.025), (0.8, 0), (0.72, -0.025), (0.1, -0.1)])
def test_the_adaptive_xi_steers_towards_its_target(entropy, expected):
    memory = {}
    assert ram.track_entropy_target(0.1, 0.0, {"entropy": 1.6}, memory) == 0
    assert ram.track_entropy_target(0.1, 0.5, {"entropy": entropy}, memory) == pytest.approx(
        expected
    )  # the target is 0.8 by now


@pytest.mark.parametrize(
    ("flags", "factors"),
    [("rising", [0, 0.25, 0.5, 0.75]), ("falling", [1, 0.75, 0.5, 0.25]), ("alternating --xi-phases 2", [-1, -1, 1, 1])],
)
@pytest.mark.slow
def test_a_schedule_reaches_each_update(flags, factors, tmp_path):
    assert train(tmp_path, f"--regulariser reco --xi 0.1 --xi-schedule {flags}", 4) == 0
    assert list(pd.read_csv(tmp_path / "updates.csv").xi_agent_0) == pytest.approx([0.1 * factor for factor in factors])


@pytest.mark.slow
def test_base_has_no_omega():
    agent = make_fixed_agent("--regulariser base")
    agent.update(1e-3)
    assert not agent.buffer.shift.any() and agent.omega == 0


def test_gae():
    # Step 1 is a true ending and step 2 a time limit, whose last observation is worth 4. With γ = λ = 0.5:
    # δ = 1 + 0.5·2 − 1 = 1;  3 + 0 − 2 = 1;  3 + 0.5·4 − 3 = 2;  4 + 0.5·6 − 4 = 3;  0 + 0.5·8 − 6 = −2
    rewards, values = torch.tensor([[1.0, 3, 3, 4, 0], [1, 2, 3, 4, 6]])[..., None]
    next_values, keep = torch.tensor([[2.0, 0, 4, 6, 8], [1, 0, 0, 1, 1]])[..., None]
    assert ram.compute_gae(rewards, values, next_values, keep, 0.5, 0.5).flatten().tolist() == [1.25, 1, 2, 2.5, -2]


def test_actions_are_drawn_from_the_policy():
    actions = (LOG_P + gumbel((200_000, 3), torch.Generator().manual_seed(0))).argmax(1)
    assert_close(actions.bincount() / len(actions), LOG_P.exp(), rtol=0, atol=0.004)


@pytest.mark.slow
@pytest.mark.parametrize("sharpness", mark_exhaustive_except([0, 1, 30, 1e3, 1e6], 1e6))
def test_every_grid_setting_stays_finite(sharpness):
    assert len(GRID) == 40
    with open_team("--num-steps 256 --bptt-steps 4 --num-envs 2 --update-epochs 1") as team:
        agent, generator = team.agents[0], torch.Generator().manual_seed(int(sharpness))
        head = agent.actor.head.weight.data
        head[:] = sharpness * torch.randn(head.shape, generator=generator)
        collect_advantages(team)
    for name, xi, kappa in [*GRID, ("reco", 0.1, math.inf), ("reco_neg", 0.1, math.inf)]:
        agent.regulariser = ram.REGULARISERS[name]._replace(kappa=kappa)
        agent.xi.fill_(math.copysign(xi, agent.regulariser.xi))
        for _ in range(2):  # then again with a policy that has moved far from the one that played
            assert all(map(math.isfinite, update_agent(agent, 1e-3).values())), (name, xi, kappa)
            assert all(parameter.grad.isfinite().all() for parameter in agent.parameters)
            head[:] = sharpness * torch.randn(head.shape, generator=generator)
