"""The parts of the tuned recipe, against NumPy and worked values."""

import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from training_support import BATCH, collect_advantages, is_same_run, open_team, pixel, ram, signal_during, train, train_until


def test_moments_equal_those_of_all_that_was_present():
    rng, moments, kept = np.random.default_rng(0), ram.RunningMeanStd(3, min_update_rate=0), []
    for count in (40, 1, 7, 300):
        samples = (rng.normal(size=(count, 3)) * [5, 0.01, 0] + [1000, 0, 7]).astype(np.float32)
        present = rng.random(count) < 0.7 * (count > 1)
        samples[~present] = -99
        moments.update(torch.from_numpy(samples), torch.from_numpy(present).float())
        kept += list(samples[present].astype(float))
    assert moments.mean.tolist() == pytest.approx(np.mean(kept, 0), rel=1e-5, abs=1e-6)
    assert moments.std.tolist() == pytest.approx(np.maximum(np.std(kept, 0), 1e-4), rel=1e-4)


def test_moments_with_a_minimum_rate_forget():
    moments = ram.RunningMeanStd(1, min_update_rate=0.5)
    for value in (0.0, 0.0, 0.0, 8.0):
        moments.update(torch.full((5, 1), value), torch.ones(5))
    assert (moments.mean.item(), moments.std.item()) == pytest.approx((4, 4))  # an even mix of 0 and 8


def test_popart_changes_the_units_and_not_the_values():
    with open_team("--norm-values") as team:
        agent, buffer = team.agents[0], team.agents[0].buffer
        team.collect_rollout()
        buffer.rewards *= 1000
        agent.estimate_advantages()
        returns = buffer.advantages + buffer.values
        agent.rescale_values()
    assert_close((agent.value_normaliser.mean[0], agent.value_normaliser.std[0]), (returns.mean(), returns.std(correction=0)))
    assert_close(
        agent.compute_values(buffer.obs[:-1], buffer.critic_hidden_states[0], buffer.keep[:-1], buffer.contexts[:-1])[0],
        buffer.values,
        rtol=0,
        atol=0.01,
    )


def test_with_normalising_the_envs_units_hardly_matter():
    """After one update has seen them, that is."""
    losses = []
    for scale, offset in ((1, 0), (100, 1000)):
        with open_team("--norm-obs --norm-values --no-clip-vloss --regulariser base") as team:
            agent = team.agents[0]
            agent.critic.head.weight.data[:] = 0
            team.collect_rollout()
            agent.buffer.obs.mul_(scale).add_(offset)
            agent.buffer.rewards.mul_(scale)
            metrics = agent.update(0.0)
            losses.append((metrics["value_loss"], metrics["policy_loss"], agent.actor.encoder(agent.buffer.obs[5])[:, :10]))
    assert_close(*losses, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("separate", [True, False])
def test_separate_clips_leave_the_actor_its_own_gradient(separate):
    with open_team("--separate-clips" * separate + " --max-grad-norm 0.01") as team:
        agent = team.agents[0]
        collect_advantages(team), agent.shift_logprobs()
        metrics = agent.train_minibatch(torch.arange(8))
    norms = [torch.cat([p.grad.flatten() for p in network.parameters()]).norm() for network in (agent.actor, agent.critic)]
    before = torch.stack([metrics["actor_grad_norm"], metrics["critic_grad_norm"]])
    assert before.min() > 0.01
    assert_close(torch.stack(norms), 0.01 * before / (before if separate else before.norm()), rtol=1e-3, atol=0)


def test_learning_sees_its_inputs_as_playing_did():
    with open_team("--recipe tuned") as team:
        for _ in range(2):
            team.collect_rollout()
            assert all(agent_metrics["approx_kl"] < 1e-9 for agent_metrics in team.update(0.0))
        first, second = (agent.actor.encoder.obs_normaliser for agent in team.agents)
    assert first.count == 2 * BATCH and not torch.equal(first.mean, second.mean)


@pytest.mark.slow
def test_a_tuned_run_resumes_exactly(tmp_path):
    train_until(2, tmp_path / "resumed", "--recipe tuned", 4)
    assert train(tmp_path / "resumed", "--recipe tuned", 4) == train(tmp_path / "uninterrupted", "--recipe tuned", 4) == 0
    assert is_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.slow
def test_a_run_keeps_the_defaults_that_it_began_under(tmp_path):
    """Release 0.2 gave three-agent Simple Spread the dissertation's settings and clipped rewards, and stored no recipe."""
    command = (
        f"--env-kwargs N=3 --no-cuda --num-envs 4 --actor-size 8 --critic-size 8 --total-timesteps 2048 --run-dir {tmp_path}"
    )
    with signal_during(1):
        assert ram.main(f"{command} --recipe source --clip-rewards True --reading 1".split())
    config = json.loads((tmp_path / "config.json").read_text())
    initial_settings = dict(config["settings"])
    for name in (
        "recipe",
        "norm_obs",
        "norm_values",
        "separate_clips",
        "encoder_size",
        "adapter_rules",
        "init_from",
        "reading",
    ):
        del config["settings"][name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert ram.main(command.split()) == 0
    assert json.loads((tmp_path / "config.json").read_text())["settings"] == initial_settings
    assert initial_settings["clip_rewards"]


def test_the_context_is_standardised_over_all_rollouts():
    with open_team("--recipe tuned --env-id simple_spread_v2 --num-steps 40") as team:
        rewards = []
        for _ in range(2):
            rewards.append(team.collect_rollout().rewards[..., 0].numpy())
            team.update(0.0)
    step_counts = np.tile(np.arange(80)[:, None] % 25, 4)  # an episode has 25 steps
    last_rewards = np.roll(np.concatenate(rewards), 1, 0) * (step_counts > 0)
    normaliser = team.agents[0].critic.encoder.context_normaliser
    assert normaliser.mean.tolist() == pytest.approx([last_rewards.mean(), step_counts.mean()], rel=1e-4)
    assert normaliser.std.tolist() == pytest.approx([last_rewards.std(), step_counts.std()], rel=1e-4)


@pytest.mark.parametrize("script", [ram, pixel])
def test_layer_norm_gives_each_sample_zero_mean_and_unit_variance(script):
    with open_team("--layer-norm --encoder-size 32 --num-steps 8", script) as team:
        team.collect_rollout()
    features = team.agents[0].actor.encoder(team.agents[0].buffer.obs[7]).detach().numpy()
    assert features.mean(1) == pytest.approx(0, abs=1e-5) and features.var(1) == pytest.approx(1, abs=0.1)
