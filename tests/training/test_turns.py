"""With turns, a buffer holds each agent's own moves. The reference is a plain list that the environment keeps."""

import copy

import numpy as np
import pytest
import reference
import torch
from case_selection import mark_exhaustive_except
from torch.testing import assert_close
from training_support import make_argv, ram

from decentralised_ppo.games import Games, Step
from decentralised_ppo.training import Hardware


class RandomTurnsEnv(Games):
    """Two agents with random turns, rewards and episode ends. `moves` records each move, its reward and its ending."""

    agents, num_actions, take_turns = ["busy", "idle"], [3, 3], True

    def reset(self, seeds):
        self.random, self.count = np.random.default_rng(seeds), len(seeds)
        self.moves = [[[] for _ in seeds] for _ in self.agents]
        self.keep = np.zeros((self.count, 2), bool)
        return self.make_step(np.zeros((self.count, 2), np.float32), np.ones(self.count, bool))

    def make_step(self, score, done, **cuts):
        self.present = self.random.random((self.count, 2)) < [0.7, 0.06]
        self.frames = self.random.normal(size=(2, self.count, 3)).astype(np.float32)
        self.masks = (self.random.random((2, self.count, 3)) < 0.6) | [True, False, False]
        return Step(list(self.frames), self.present, score, self.keep.copy(), done, list(self.masks), **cuts).to("cpu")

    def step(self, actions):
        score = self.random.normal(size=(self.count, 2)).astype(np.float32)
        done, timed_out = self.random.random(self.count) < 0.03, self.random.random((self.count, 1)) < 0.5
        last = self.random.normal(size=(2, self.count, 3)).astype(np.float32)
        for n, a in np.ndindex(self.count, 2):
            if self.present[n, a]:
                move = {"frame": self.frames[a, n], "mask": self.masks[a, n], "action": actions[n, a].item(), "reward": 0.0}
                self.moves[a][n].append(move | {"first": not self.keep[n, a]})
                self.keep[n, a] = True
            if self.keep[n, a]:
                self.moves[a][n][-1]["reward"] += score[n, a]
                if done[n]:
                    self.moves[a][n][-1]["end"] = last[a, n] if timed_out[n] else None
        self.keep[done] = False
        return self.make_step(score, done, cut=(done[:, None] & timed_out).repeat(2, 1), last_frames=list(last))


@torch.no_grad()
def annotate_moves(moves, actor, critic):
    """Add nn.GRU's outputs to one agent's moves in one environment, skipping the steps between them."""
    for move in moves:
        if move["first"]:
            obs, states = torch.zeros(2, 3), (torch.zeros(24), torch.zeros(16))
        obs = torch.cat([obs[1:], torch.tensor(move["frame"])[None]])
        (logits, actor_state), (value, critic_state) = actor(obs, states[0]), critic(obs, states[1])
        move |= {"obs": obs, "state": states[0], "logits": logits, "value": value[0]}
        states = actor_state, critic_state
        if "end" in move:
            cut = move["end"] is not None
            move["after"] = critic(torch.cat([obs[1:], torch.tensor(move["end"])[None]]), critic_state)[0][0] if cut else 0.0


@pytest.mark.parametrize("seed", mark_exhaustive_except([1, 2], 1))
@pytest.mark.slow
def test_every_move_is_learned_once_with_all_that_it_was_paid(seed):
    args = ram.parse_args(make_argv(f"--seed {seed} --num-steps 16 --frame-stack 2 --clip-rewards False --gamma 0.9 --xi 0.1"))
    team, buffers = ram.Team(args, envs := RandomTurnsEnv(), Hardware(args)), []
    for agent in team.agents:
        agent.actor.head.weight.data *= 100
    for _ in range(25):
        team.collect_rollout()
        omegas = [agent.omega.clone() for agent in team.agents]
        team.update(0.0)
        buffers.append(
            [{name: x.clone() for name, x in vars(agent.buffer).items() if torch.is_tensor(x)} for agent in team.agents]
        )
        for stored, omega in zip(buffers[-1], omegas):
            stored["carried"] = omega
    seen = {"long waits": 0, "cuts": 0, "forced": 0}
    for agent, moves_by_env in zip(team.agents, envs.moves):
        networks = reference.Network(agent.actor), reference.Network(agent.critic)
        for n, moves in enumerate(moves_by_env):
            annotate_moves(moves, *networks)
            done = 0
            for stored in (entry[agent.seat.number] for entry in buffers):
                count, advantage, omega = int(stored["present"][:, n].sum()), 0.0, stored["carried"]
                seen["long waits"] += count == 0
                for row, move in reversed(list(enumerate(moves[done : done + count]))):
                    for name, key in (("obs", "obs"), ("actor_hidden_states", "state"), ("values", "value")):
                        assert_close(stored[name][row, n], move[key], rtol=1e-4, atol=1e-5)
                    assert stored["actions"][row, n] == move["action"]
                    assert stored["policy_loss_mask"][row, n] == (move["mask"].sum() > 1)
                    assert stored["rewards"][row, n] == pytest.approx(move["reward"], abs=1e-5)
                    if "end" not in move and done + row + 1 == len(moves):
                        advantage = stored["advantages"][row, n]  # its next move was still to be made when play stopped
                        continue
                    after = move["after"] if "end" in move else moves[done + row + 1]["value"]
                    advantage = move["reward"] + 0.9 * after - move["value"] + 0.9 * 0.95 * advantage * ("end" not in move)
                    assert stored["advantages"][row, n].item() == pytest.approx(float(advantage), abs=1e-4)
                    seen["cuts"] += move.get("end") is not None
                for row, move in enumerate(moves[done : done + count]):
                    p, p_d = reference.compute_probabilities(move["logits"], torch.tensor(move["mask"]), move["action"])
                    seen["forced"] += len(p) == 1
                    increment = reference.xi_zeta(team.args, agent.seat.number, p, p_d) if len(p) > 1 else 0
                    omega = reference.compute_next_omega(team.args, agent.seat.number, omega, stored["carried"], increment)
                    assert stored["shift"][row, n].item() == pytest.approx(omega.item(), abs=1e-3)
                done += count
            assert len(moves) - done == (envs.keep[n, agent.seat.number] and not envs.present[n, agent.seat.number])
    assert min(seen.values()) > 10, seen


@pytest.mark.slow
def test_the_critics_context_is_the_last_moves_reward_and_the_number_of_moves():
    """With λ = 0, an advantage also shows the value of the next move, or of a truncated episode's last observation."""
    flags = "--num-steps 16 --frame-stack 1 --clip-rewards False --gamma 0.9 --gae-lambda 0 --critic-context --no-recurrent"
    args = ram.parse_args(make_argv(flags))
    team, buffers = ram.Team(args, envs := RandomTurnsEnv(), Hardware(args)), []
    for agent in team.agents:
        agent.critic.encoder.context_normaliser.update = lambda *_: None  # so that the critic is one fixed function
    for _ in range(25):
        team.collect_rollout()
        team.update(0.0)
        buffers.append([copy.deepcopy(agent.buffer) for agent in team.agents])
    truncation_count = 0
    for agent_index, n in np.ndindex(2, args.num_envs):
        critic = team.agents[agent_index].critic

        def compute_value(frame, context, critic=critic):
            inputs = torch.tensor([*frame, *np.clip(context, -10, 10)], dtype=torch.float32)
            return critic.head(critic.hidden(inputs).tanh()).item()

        rows = [(each[agent_index], row) for each in buffers for row in range(int(each[agent_index].present[:, n].sum()))]
        moves = envs.moves[agent_index][n]
        for (buffer, row), move, next_move in zip(rows, moves, moves[1:]):
            if move["first"]:
                context = [0.0, 0]
            next_context = [move["reward"], context[1] + 1]
            assert buffer.contexts[row, n].tolist() == pytest.approx(context, abs=1e-5)
            next_frame = move.get("end", next_move["frame"])
            next_value = 0 if next_frame is None else compute_value(next_frame, next_context)
            expected = move["reward"] + 0.9 * next_value - compute_value(move["frame"], context)
            assert buffer.advantages[row, n].item() == pytest.approx(expected, abs=1e-4)
            context, truncation_count = next_context, truncation_count + (move.get("end") is not None)
    assert truncation_count > 10
