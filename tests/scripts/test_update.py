"""The whole update, against plain PyTorch."""

import itertools

import cuda_fakes  # noqa: F401
import pytest
import reference
import torch
from case_selection import mark_exhaustive, mark_exhaustive_except
from torch.testing import assert_close
from training_support import add_biases, collect_episodes, open_team, pixel, ram

from decentralised_ppo.gru import dispatch

# The reference takes a row for each step. tests/training/test_turns.py checks the rows that the newer rules give.
RAGGED = "--env-id toy_envs:Ragged --adapter-rules 1"
CASES = {
    "spread": (ram, "--regulariser reco_neg shannon --xi 0.01 0.2"),
    "sharp clip": (ram, "--regulariser ade_neg reco --xi 0.1 --kappa 2 --no-carry-omega --no-norm-adv --no-clip-vloss"),
    "reading 1": (ram, "--regulariser ade_neg shannon --xi 0.01 0.2 --reading 1"),
    "ablated": (ram, "--regulariser ade base --base-zeta 0 --no-entropy-loss --no-shift-logprobs --bptt-steps 16"),
    "leavers, masks and time limits": (
        ram,
        f"{RAGGED} --num-envs 4 --bptt-steps 8 --regulariser reco ade_neg shannon --xi 0.05",
    ),
    "atari": (ram, "--env-id boxing --env-kwargs max_cycles=30"),
    "pixels": (
        pixel,
        "--env-kwargs max_cycles=3 --num-steps 4 --bptt-steps 2 --encoder-size 32 --learning-rate 1e-5",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "code"),
    mark_exhaustive_except(
        itertools.product(CASES, ["CPU kernel", "GPU kernel", "as written"]),
        *[(case, "CPU kernel") for case in CASES if case not in ("spread", "atari")],
        *[("leavers, masks and time limits", code) for code in ("GPU kernel", "as written")],
    ),
)
def test_two_updates_match_the_reference(case, code, monkeypatch):
    script, flags = CASES[case]
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: code == "GPU kernel")
    if code == "as written":
        monkeypatch.setattr(script.Network, "unroll", script.Network.unroll.__wrapped__)
    sizes = f"--num-envs 2 --num-steps 16 --bptt-steps 4 --update-epochs {1 + (code == 'CPU kernel')}"
    sizes += " --env-kwargs max_cycles=7" * ("--env-" not in flags)
    with open_team(f"--learning-rate 3e-3 {sizes} {flags}", script) as team:
        assert team.hardware.grus == {"plain" if code == "as written" else "kernel"}
        if script is pixel:
            add_biases(team.agents)
        learners = [reference.Learner(agent) for agent in team.agents]
        for _ in range(2):  # the second starts mid-episode, with a carried Ω and a used optimiser
            assert collect_episodes(team), "episodes must end inside the rollout"
            for agent, learner in zip(team.agents, learners):
                learner.read(agent.buffer)

                def train_both(chunks, agent=agent, learner=learner):
                    actual, expected = type(agent).train_minibatch(agent, chunks), learner.minibatch(chunks)
                    assert {name: actual[name].item() for name in expected} == pytest.approx(expected, rel=2e-3, abs=2e-5)
                    for reference_parameter, parameter in learner.pairs:
                        assert (
                            parameter.grad - reference_parameter.grad
                        ).norm() <= 2e-3 * reference_parameter.grad.norm() + 1e-7
                        assert_close(parameter, reference_parameter, rtol=0, atol=team.args.learning_rate / 20)
                    return actual

                agent.train_minibatch = train_both
                agent.update(team.args.learning_rate)
                assert agent.omega.item() == pytest.approx(learner.carry, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "precision"), [(ram, "float32"), (ram, "bfloat16"), (pixel, "float32"), *mark_exhaustive((pixel, "bfloat16"))]
)
def test_replayed_logprobs_equal_the_rollouts(script, precision):
    flags, tolerance = "--env-kwargs max_cycles=11 --num-envs 2" * (script is pixel), 1e-5 if precision == "float32" else 1e-2
    with open_team(f"{flags} --actor-size 512 --precision {precision}", script) as team:
        agent, buffer = team.agents[0], team.agents[0].buffer
        agent.actor.head.weight.data *= 300 if script is pixel else 100  # a near-uniform policy would hide a wrong state
        for _ in range(2):
            team.collect_rollout()
        agent.shift_logprobs()
        assert not buffer.keep.all() and buffer.logprobs.std() > 0.05
        for chunk, start in enumerate(range(0, 32, 8)):
            steps = slice(start, start + 8)
            log_p = agent.actor(buffer.obs[steps], buffer.actor_hidden_states[chunk], buffer.keep[steps])[0].log_softmax(-1)
            replayed = log_p.gather(-1, buffer.actions[steps, :, None])[..., 0]
            assert_close(replayed, buffer.logprobs[steps], rtol=0, atol=tolerance)


def get_update_results(team, agent):
    metrics = agent.update(1e-3)
    learned = [x for network in (agent.actor, agent.critic, agent.value_normaliser) for x in network.state_dict().values()]
    return torch.cat([torch.stack(list(metrics.values())), *(x.flatten() for x in learned)])


@pytest.mark.slow
def test_agents_that_act_on_threads_learn_the_same():
    with open_team("--threads 2") as in_turn, open_team("--threads 2") as at_once:
        in_turn.act_on_threads, at_once.act_on_threads = False, True
        for _ in range(2):
            assert (collect_episodes(in_turn), in_turn.update(1e-3)) == (collect_episodes(at_once), at_once.update(1e-3))


@pytest.mark.parametrize("change", ["data", "settings"])
@pytest.mark.parametrize("agent_index", [0, 1])
@pytest.mark.parametrize("flags", ["", "--norm-obs --norm-values --separate-clips --encoder-size 8"])
def test_an_agents_update_does_not_depend_on_the_others(change, agent_index, flags):
    other = ["reco_neg", "reco_neg"]
    if change == "settings":
        other[1 - agent_index] = "ade"
    with open_team(flags) as plain, open_team(f"{flags} --regulariser {' '.join(other)}") as changed:
        plain.collect_rollout(), changed.collect_rollout()
        if change == "data":
            buffer = changed.agents[1 - agent_index].buffer
            buffer.obs *= -3
            buffer.rewards *= 1000
            torch.rand(9, generator=changed.agents[1 - agent_index].generator), torch.rand(9)
        before, after = ([get_update_results(team, agent) for agent in team.agents] for team in (plain, changed))
    assert torch.equal(before[agent_index], after[agent_index])
    assert not torch.equal(before[1 - agent_index], after[1 - agent_index])


@pytest.mark.parametrize("rules", [1, 2])
@pytest.mark.slow
def test_a_departed_agent_and_a_masked_action_add_nothing(rules):
    with open_team(f"{RAGGED} --adapter-rules {rules}") as plain, open_team(f"{RAGGED} --adapter-rules {rules}") as changed:
        plain.collect_rollout(), changed.collect_rollout()
        changed.agents[0].actor.head.bias.data[3] = 50  # the action that `a` may never take
        buffer = changed.agents[1].buffer
        gone = (buffer.present == 0) & (torch.arange(32)[:, None] != buffer.moves)  # that row is what it sees next
        assert gone.float().mean() > 0.5
        buffer.obs[:-1][gone], buffer.rewards[gone], buffer.logits[gone] = 5, 99, torch.tensor([3.0, -3.0])
        for agent_index in (0, 1):
            results = [get_update_results(team, team.agents[agent_index]) for team in (plain, changed)]
            assert (results[0] != results[1]).sum() == (agent_index == 0)  # but for the bias that we set
        assert not changed.agents[0].actor.head.weight.grad[3].any()


@pytest.mark.slow
def test_weights_start_orthogonal_with_their_gains():
    with open_team("--num-envs 2 --encoder-size 32", pixel) as team:
        actor, critic = team.agents[0].actor, team.agents[0].critic
        gains = [(actor.input.weight, 1), (actor.recurrent.weight, 1), (actor.head.weight, 0.01), (critic.head.weight, 1)]
        for weight, gain in gains + [(weight, 2**0.5) for weight in (*actor.encoder.weights, critic.encoder.linear.weight)]:
            values = torch.linalg.svdvals(weight.detach().flatten(1))
            assert_close(values, torch.full_like(values, gain), rtol=1e-3, atol=0)
        assert not any(parameter.any() for parameter in team.agents[0].parameters if parameter.dim() == 1)
        assert not torch.equal(actor.head.weight, team.agents[1].actor.head.weight)


def test_target_kl_ends_an_update_early_and_ignores_the_shift():
    def count_adam_steps(flags):
        with open_team(f"--regulariser shannon --xi 0.2 {flags}") as team:
            team.collect_rollout(), team.update(team.args.learning_rate)
            return team.agents[0].optimizer.state[team.agents[0].parameters[0]]["step"]

    assert count_adam_steps("--target-kl 0.01") == 4  # the shifted ratio's KL would be in the thousands
    assert count_adam_steps("--target-kl 1e-12 --learning-rate 0.01") == 2
