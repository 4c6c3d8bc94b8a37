"""Each baseline's loss against a value calculated independently, and the properties that its paper rests on."""

import itertools
from math import log
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from baseline_support import open_team
from case_selection import mark_exhaustive_except
from pytest import approx
from torch import nn, tensor

from decentralised_ppo.baselines import coma, dqn, maddpg, mappo, qmix
from decentralised_ppo.baselines.networks import TeamSpec, dueling, others
from decentralised_ppo.baselines.play import Rollout, look_ahead
from decentralised_ppo.baselines.replay import PrioritisedReplay, Replay

TOY = "--env-id toy_envs --adapter-rules 1"  # so that inputs have no part for waiting


def make_rollout(actions, rewards, keep, alive=None, present=None, count=3, inputs=1):
    """Build one environment's Rollout from lists [T][A]."""
    actions = tensor(actions)[:, None]
    keep, alive, present = (tensor(x).bool()[:, None] for x in (keep, alive or keep, present or np.ones_like(keep)))
    obs, masks = torch.zeros(*actions.shape, inputs), torch.ones(*actions.shape, count, dtype=torch.bool)
    rewards = tensor(rewards).float()[:, None]
    return Rollout(obs, masks, actions, rewards, present, keep, alive, obs + 1, masks.clone(), *[obs[..., :0]] * 3)


def make_spec(agents=2, inputs=4, actions=3):
    return TeamSpec(agents, inputs, actions, True, torch.Generator().manual_seed(0), torch.float32)


class FakeNetwork(nn.Module):
    """A network whose outputs are a known function of its inputs."""

    def __init__(self, function):
        super().__init__()
        self.forward = function

    def unroll(self, x, state, keep):
        return self(x), state.expand(len(x) + 1, *state.shape)


def make_lookup_network(*rows):
    """A network whose outputs [A][K] are the row that its first input names."""
    return FakeNetwork(lambda x: tensor(rows).float()[x[..., 0].long(), torch.arange(len(rows[0]))])


def test_ppo_loss():
    # Two actions at 0.75 and 0.25. The ratios are 1.5, 0.5 and 1.5, and the fourth step is one that the agent was absent from.
    logits, column = tensor([0.75, 0.25]).log().expand(4, 1, 1, 2), lambda *values: tensor(values).view(4, 1, 1)
    batch = SimpleNamespace(masks=None, actions=column(0, 1, 0, 0), logprobs=column(0.5, 0.5, 0.5, 0.5).log())
    batch.advantages, batch.returns, batch.present = column(2.0, -1, -1, 99), column(1.0, 0, 0, 99), column(1, 1, 1, 0)
    loss, metrics = mappo.compute_ppo_loss(mappo.Args(), logits, column(0.0, 2, 1, 0), batch)
    policy_loss, entropy = -(2 * 1.2 - 0.8 - 1.5) / 3, -0.75 * log(0.75) - 0.25 * log(0.25)
    assert loss.item() == approx(policy_loss + 0.5 * (1 + 4 + 1) / 3 - 0.01 * entropy)
    assert metrics["clipfrac"].item() == 1


@pytest.mark.parametrize("algorithm", ["ppo", "mappo", "rmappo"])
def test_only_mappos_critic_sees_the_partner_and_the_first_ratio_is_1(algorithm):
    with open_team(algorithm, f"{TOY} --env-kwargs length=7") as team:
        team.run_update(0)
        batch = team.make_batch(steps := team.rollout()[0])
    assert torch.equal(batch.critic_obs[..., 0, 5:], steps.obs[..., 1, : 0 if algorithm == "ppo" else 3])
    logits, _ = team.policy.unroll(batch.obs[5:], batch.states[5], batch.follows[5:])  # a chunk, with an episode's end in it
    assert logits.log_softmax(-1).gather(-1, batch.actions[5:, ..., None])[..., 0].detach() == approx(
        batch.logprobs[5:], abs=1e-5
    )


def test_mappos_returns_bootstrap_a_time_limit_and_not_an_ending():
    steps = make_rollout([[0, 0]] * 2, [[1, 1], [2, 2]], keep=[[1, 1], [0, 0]], alive=[[1, 1], [1, 0]], inputs=5)
    with open_team("mappo", f"{TOY} --num-envs 1 --gamma 0.5 --gae-lambda 1") as team:
        team.critic.forward = lambda x: 80 * x[..., :1]  # 0 now and 8 next, as values come in tenths before any return is seen
        batch = team.make_batch(steps._replace(next_obs=steps.next_obs * tensor([0, 1]).view(2, 1, 1, 1)))
    mean, std = team.return_normaliser()
    assert (mean + std * batch.returns).flatten().tolist() == approx([1 + 0.5 * 6, 1 + 0.5 * 2, 2 + 0.5 * 8, 2])
    assert (mean.item(), std.item()) == approx((3.5, np.std([4, 2, 6, 2])))


@pytest.mark.parametrize("algorithm", ["dqn", "dron"])
def test_dqn_loss(algorithm):
    steps = make_rollout([[1, 2]], [[1, -1]], keep=[[1, 0]])
    with open_team(algorithm, f"{TOY} --gamma 0.9") as team:
        team.policy = make_lookup_network([[0, 2, 0], [0, 0, 3]], [[5, 6, 7], [9, 9, 9]])
        team.target = make_lookup_network([[0, 0, 0], [0, 0, 0]], [[30, 20, 10], [9, 9, 9]])
    # The online network prefers action 2, which the target values at 10 and not 30. The second agent's episode has ended.
    assert team.compute_loss(steps, tensor([[0.5, 1]]))[0].tolist() == approx([0.5 * (2 - (1 + 0.9 * 10)) ** 2, (3 + 1) ** 2])
    steps.next_masks[..., 2] = False
    assert team.compute_loss(steps, tensor([[1, 1]]))[1].flatten().tolist() == approx([2 - (1 + 0.9 * 20), 4])


def test_dron_weighs_dueling_experts_by_the_opponent():
    network = dqn.QNetwork(dqn.Args(algorithm="DRON", experts=2), make_spec(inputs=5, actions=2))
    network.body, network.gate = (
        FakeNetwork(lambda obs: obs * tensor([1.0, 2, 0, 5, 0, 4])),
        FakeNetwork(lambda seen: seen[:2].log()),
    )
    # The experts' Q-values are 1 ± 1 and 5 ∓ 2.
    assert network(tensor([1, 0.75, 0.25, 0, 0])).tolist() == approx([0.75 * 2 + 0.25 * 3, 0.75 * 0 + 0.25 * 7])
    assert dueling(tensor([10.0, 1, 2, 6])).tolist() == [8, 9, 13]


def test_dron_sees_the_opponents_last_action_and_its_moving_average():
    with open_team("dron", TOY) as team:
        steps = team.rollout()[0]
    other_actions = np.eye(3)[steps.actions[:, 0, 1]]
    assert steps.obs[2, 0, 0, 5:].tolist() == approx([*other_actions[1], *(0.09 * other_actions[0] + 0.1 * other_actions[1])])
    assert not steps.obs[5, 0, 0, 5:].any()  # a new episode


@pytest.mark.slow
def test_drqn_and_qmix_losses():
    steps = make_rollout([[0, 1], [1, 1]], [[1, 3], [0, 2]], keep=[[1, 1], [0, 0]])
    steps = steps._replace(obs=tensor([0.0, 1]).view(2, 1, 1, 1).expand(2, 1, 2, 1))
    online, target = (
        make_lookup_network([[2, 0, 0], [0, 1, 0]], [[0, 4, 9], [0, 3, 0]]),
        make_lookup_network([[0] * 3] * 2, [[6, 0, 2], [0, 4, 1]]),
    )
    with open_team("drqn", f"{TOY} --gamma 0.5") as team:
        team.policy, team.target["policy"] = online, target
    assert team.compute_loss(steps)[0].tolist() == approx([((2 - 1 - 3) ** 2 + 4**2) / 2, ((1 - 3 - 2) ** 2 + 1**2) / 2])

    with open_team("qmix", f"{TOY} --gamma 0.5") as team:
        team.policy, team.target["policy"] = online, target
    team.online["mixer"] = FakeNetwork(lambda q, state: q[..., :1] + 2 * q[..., 1:] + state[..., :1])
    team.target["mixer"] = FakeNetwork(lambda q, state: q.sum(-1, keepdim=True) + 4 * state[..., :1])
    # The team's rewards are 2 and 1, its Q-values 2 + 2 and 4 + 6 + 1, and the first step's next is 6 + 4 + 4.
    assert team.compute_loss(steps)[0].item() == approx(((4 - 2 - 0.5 * 14) ** 2 + (11 - 1) ** 2) / 2)


def test_the_mixer_against_a_worked_value():
    mixer = qmix.Mixer(qmix.Args(), make_spec(), 1)
    outputs = {
        "first_weights": [1.0, -2, -3, 0.5],
        "first_biases": [1.0, -9],
        "second_weights": [-2.0, 1],
        "second_bias": [-5.0],
    }
    for name, values in outputs.items():
        setattr(mixer, name, FakeNetwork(lambda state, values=values: tensor(values)))
    assert mixer(tensor([1.0, 2]), None).item() == approx(2 * (1 + 6 + 1) + np.expm1(2 + 1 - 9) - 5)


def test_the_mixer_is_monotonic_so_each_agents_best_is_the_teams():
    generator, mixer = torch.Generator().manual_seed(1), qmix.Mixer(qmix.Args(), make_spec(agents=3), 6)
    for weight in mixer.parameters():
        weight.data.normal_(std=0.3, generator=generator)
    state, q = torch.randn(500, 6, generator=generator), torch.randn(500, 3, 4, generator=generator)
    (gradients,) = torch.autograd.grad(mixer(chosen := q[..., 0].clone().requires_grad_(), state).sum(), chosen)
    assert gradients.min() > 0 and gradients.std() > 1
    joint_actions = tensor(list(itertools.product(range(4), repeat=3)))
    values = torch.cat([mixer(q[:, range(3), actions], state) for actions in joint_actions], 1)
    assert torch.equal(joint_actions[values.argmax(1)], q.argmax(-1))


def test_coma_losses():
    steps = make_rollout([[0, 1], [1, 1]], [[1, 3], [0, 2]], keep=[[1, 1], [0, 0]], alive=[[1, 1], [1, 0]], count=2)
    logprobs = coma.compute_logprobs(tensor([0.9, 0.1]).log().expand(2, 1, 2, 2), steps.masks, 0.25)  # 0.8 and 0.2
    q = tensor([[[[5.0, 0], [1, 2]]], [[[0, 10], [3, 3]]]])
    # The baselines are 4, 1.2, 2 and 3.
    assert coma.compute_actor_loss(q, logprobs, steps).tolist() == approx(
        [-(log(0.8) + 8 * log(0.2)) / 2, -0.8 * log(0.2) / 2], rel=1e-5
    )
    # The team's rewards are 2 and 1. The first agent's last step is cut by a time limit, and the second's is an ending.
    returns = coma.compute_lambda_returns(tensor([[[7.0, 7]], [[4, 6]]]), tensor([[[4.0, 6]], [[8, 8]]]), steps, 0.5, 0.8)
    assert returns.flatten().tolist() == approx([2 + 0.5 * (0.2 * 4 + 0.8 * 5), 2 + 0.5 * (0.2 * 6 + 0.8 * 1), 1 + 0.5 * 8, 1])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", mark_exhaustive_except(["coma", "commnet"], "commnet"))
def test_comas_advantage_is_zero_on_average_over_the_actions_really_played(algorithm):
    with open_team(algorithm, "--env-id toy_envs:Ragged --num-envs 32 --num-steps 70") as team, torch.no_grad():
        for weight in team.networks.parameters():
            weight.normal_(std=0.3, generator=team.generator)
        steps = team.rollout()[0]
        logprobs = coma.compute_logprobs(
            team.policy.unroll(steps.obs, steps.states[0], steps.follows)[0], steps.masks, team.epsilon()
        )
        view = team.make_critic_obs(steps.obs, steps.actions, steps.present, steps.global_state)
        advantages = coma.compute_counterfactual_advantages(dueling(team.critic(view)), logprobs)
    assert (logprobs.exp() * advantages).sum(-1).abs().max() < 1e-4
    played = advantages.gather(-1, steps.actions[..., None])[steps.present]
    assert played.std() > 1 and played.mean().abs() < 3 * played.std() / len(played) ** 0.5
    # The baseline is free of bias only if the agent's own action is hidden from it. The others' are not.
    changed = (
        team.make_critic_obs(steps.obs, (steps.actions + tensor([1, 0, 0])) % 4, steps.present, steps.global_state) != view
    )
    assert changed.any(-1).flatten(0, 1).all(0).tolist() == [False, True, True] and not changed[:, :, 0].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, saturates", mark_exhaustive_except([("", False), ("--norm-messages False", True)], ("", False))
)
def test_commnets_messages_survive_the_first_updates(flags, saturates):
    with open_team("commnet", flags) as team:
        for update in range(25):
            team.run_update(update)
        messages = []
        team.policy.head.register_forward_pre_hook(lambda _, inputs: messages.append(inputs[0]))
        team.rollout()
    assert ((torch.cat(messages).abs() > 0.95).float().mean() > 0.5) == saturates


def test_maddpg_losses():
    steps = make_rollout([[0, 1]], [[1, -2]], keep=[[1, 0]], alive=[[1, 1]])
    with open_team("maddpg", f"{TOY} --gamma 0.5") as team:
        team.spec = team.spec._replace(inputs=1)
    weights = tensor([[100.0], [1], [2], [3], [0], [10], [20], [30]])  # own observation and action, then the partner's
    team.critic, team.target["critic"] = FakeNetwork(lambda x: x @ weights), FakeNetwork(lambda x: x @ weights / 2)
    team.target["policy"] = FakeNetwork(lambda obs: tensor([[0.0, 0, 1], [1, 0, 0]]))
    critic_obs = team.make_critic_obs(steps.obs, steps.actions, steps.present, steps.global_state)
    noise = torch.zeros(1, 1, 2, 3)
    errors = [21 - (1 + 0.5 * 113 / 2), 12 - (-2 + 0.5 * 131 / 2)]
    assert team.compute_critic_loss(steps, critic_obs, noise).tolist() == approx(np.square(errors))

    logits = tensor([[0.2, 0.3, 0.5], [0.5, 0.3, 0.2]]).log().requires_grad_()
    team.policy = FakeNetwork(lambda obs: logits.expand(1, 1, 2, 3))
    penalty = 1e-3 * (log(0.2) ** 2 + log(0.3) ** 2 + log(0.5) ** 2) / 3
    loss = team.compute_actor_loss(steps, critic_obs, noise)[0]
    assert loss.tolist() == approx([penalty - (3 + 20), penalty - (1 + 10)])  # its own new action, and the partner's old one
    loss[0].backward()
    gradients = [2e-3 * log(p) / 3 - p * (q - 2.3) for p, q in ((0.2, 1), (0.3, 2), (0.5, 3))]
    assert logits.grad.flatten().tolist() == approx([*gradients, 0, 0, 0], abs=1e-6)


def test_centring_takes_the_same_amount_from_every_return(full_random_play):
    steps = make_rollout(
        [[0, 0]] * 3, [[1, 0], [2, 5], [4, 0]], keep=[[1, 1], [1, 0], [0, 0]], present=[[1, 1], [1, 1], [1, 0]]
    )
    with open_team("dqn", f"{TOY} --gamma 0.5") as team:
        assert team.random_value.tolist() == approx([2, 2], abs=0.15)  # a reward of 1 on average, indefinitely
    discounts = tensor([1, 0.5, 0.25])
    assert (discounts @ (steps.rewards - team.centred(steps).rewards)[:, 0]).tolist() == approx(team.random_value.tolist())


@pytest.mark.slow
def test_looking_ahead_past_a_time_limit_equals_a_longer_episode():
    with open_team("drqn", f"{TOY} --num-steps 12 --frame-stack 2") as team, torch.no_grad():
        steps = team.rollout()[0]
    with open_team("drqn", f"{TOY} --num-steps 12 --frame-stack 2 --env-kwargs length=6") as longer, torch.no_grad():
        played = longer.rollout()[0]
        assert torch.equal(steps.next_obs[:5], played.obs[1:6]) and not torch.equal(steps.obs[5], played.obs[5])
        expected = longer.policy.unroll(played.obs, played.states[0], played.follows)[0]
        now, ahead, states = look_ahead(team.policy, steps.obs, steps.next_obs, steps.states[0], steps)
    assert ahead[:5] == approx(expected[1:6], abs=1e-6) and ahead[5:9] == approx(now[6:10])
    assert states[:-1] == approx(steps.states, abs=1e-5) and states[-1] == approx(team.players.state, abs=1e-5)


def make_numbered_rollout(start, count):
    return make_rollout([[0, 0]] * count, [[n, -n] for n in range(start, start + count)], keep=[[1, 1]] * count)


def test_replay_keeps_the_newest_sequences_whole():
    replay = Replay(3, 2, torch.Generator().manual_seed(0))
    for start in (0, 4):
        replay.add(make_numbered_rollout(start, 4))
    assert set(map(tuple, replay.sample(100).rewards[..., 0].T.tolist())) == {(2, 3), (4, 5), (6, 7)}


def test_prioritised_replay_draws_by_each_agents_own_errors():
    replay = PrioritisedReplay(1000, 2, 0.5, torch.Generator().manual_seed(0), torch.device("cpu"))
    replay.add(make_numbered_rollout(0, 600))
    replay.update(tensor([[5, 300], [599, 7]]), tensor([[400.0**2, -(100.0**2)], [200.0**2, 1]]))
    steps, weights, rows = replay.sample_by_priority(20_000, beta=0.5)
    assert torch.equal(steps.rewards[0], rows.T * tensor([1, -1])) and len(rows.unique()) == 600
    frequencies = [(rows[agent_index] == row).float().mean() for agent_index, row in ((0, 5), (0, 300), (1, 599), (1, 5))]
    assert frequencies == approx([400 / 1198, 200 / 1198, 100 / 699, 1 / 699], abs=0.01)
    assert weights[rows[0] == 5, 0].unique().tolist() == approx([400**-0.5]) and weights.max() == 1
    replay.add(make_numbered_rollout(600, 1))  # the newest gets the highest priority yet seen
    assert (replay.sample_by_priority(20_000, 1)[2][0] == 600).float().mean() == approx(400 / 1598, abs=0.01)


def test_others_are_in_cyclic_order_from_the_next_index():
    assert others(tensor([[1], [2], [3]])).tolist() == [[2, 3], [3, 1], [1, 2]]
    assert others(tensor([[1]])).shape == (1, 0)


def test_maddpgs_sample_is_one_hot():
    assert maddpg.sample_straight_through(tensor([0.3, 2.0, -1])).tolist() == [0, 1, 0]
