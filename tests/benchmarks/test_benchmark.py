"""The benchmark: its timing and tables, and that the plain port and the peer do the work that they are timed on."""

import copy
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from training_support import ROOT, open_team, ram, read_error_line

from benchmarks import bare_env, baselines, cli, common, plain_port
from benchmarks.plain_envs import make_env, make_vector_env
from benchmarks.report import PEER, PLAIN_PORT, Row, format_speed_table, format_time_to_score_table
from benchmarks.time_to_score import TimeToScore, measure_time_to_score
from benchmarks.timing import RunFailedError, Timing, Update, measure_speed, read_updates

pytest_plugins = ["peer_fixtures"]

# Its clock is simulated, so the speed is known exactly: a warm-up of 1,000 s, then 100 timesteps every 2 s.
FAKE_TRAINER = """
import itertools, json, os, pathlib, sys, time
run_dir = pathlib.Path(sys.argv[-1])
run_dir.mkdir()
(run_dir / "config.json").write_text(json.dumps({"device": str(os.getpid()), "precision": "float32"}))
with open(run_dir / "updates.csv", "w", buffering=1) as file:
    print("step,seconds", file=file)
    for update in itertools.count():
        print(f"{100 * (update + 1)},{1000 + 2 * update}", file=file)
        time.sleep(0.05)
"""


@pytest.mark.parametrize(("jobs", "updates", "seconds"), [(1, 10, 0), (3, 1, 20)])
@pytest.mark.slow
def test_timing_drops_warm_up_sums_jobs_and_stops_them(jobs, updates, seconds):
    timing = measure_speed([sys.executable, "-c", FAKE_TRAINER], jobs, updates, seconds, timeout=600)
    assert timing.timesteps_per_second == 50 * jobs
    assert timing.updates >= 10
    assert timing.peak_megabytes > jobs
    with pytest.raises(ProcessLookupError):
        os.kill(int(timing.device), 0)


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [("raise OSError('no ROM')", 600, "status 1: OSError: no ROM"), ("import signal; signal.pause()", 0.2, "no update")],
)
@pytest.mark.slow
def test_timing_reports_a_failed_or_stuck_run(code, timeout, message):
    with pytest.raises(RunFailedError, match=message):
        measure_speed([sys.executable, "-c", code], 1, 1, 0, timeout)


# After 50 s of compiling, 1,000 episodes an update at 2 s each. The team scores 0, 10, 20 and 30 in them.
FAKE_LEARNER = """
import pathlib, sys
(run_dir := pathlib.Path(sys.argv[-1])).mkdir()
rows = "".join(f"{episode + 1},99,{episode // 1000 * 4},{episode // 1000 * 6}\\n" for episode in range(4000))
(run_dir / "episodes.csv").write_text("step,return_a,score_a,score_b\\n" + rows)
(run_dir / "updates.csv").write_text("step,seconds\\n1000,52\\n2000,54\\n3000,56\\n4000,58\\n")
"""


@pytest.mark.slow
def test_time_to_score_is_measured_with_and_without_start_up():
    reached, never = (measure_time_to_score([sys.executable, "-c", FAKE_LEARNER], score, 4000, 600) for score in (15, 31))
    assert (reached.timesteps, reached.training_seconds, never) == (2500, 6, None) and 4 < reached.whole_seconds < 50
    results = [TimeToScore(10, 5, 3), None, TimeToScore(30, 7, 4)]
    rows = [Row("a", "ours", [], arrivals=results), Row("a", PEER, [], arrivals=[None])]
    lines = format_time_to_score_table(rows).splitlines()
    assert lines[2:] == ["| ours | 2 of 3 | 30 | 7.0 | 4.0 |", f"| {PEER} | 0 of 1 | never | never | never |"]


def test_half_written_row_is_not_read(tmp_path):
    (tmp_path / "updates.csv").write_text("step,seconds\r\n64,1.5\r\n128,2")
    assert read_updates(tmp_path) == [Update(64, 1.5)]


def test_table_compares_medians_within_an_env():
    def make_row(env_id, name, *speeds):
        return Row(env_id, name, [], timings=[Timing(speed, 3.0, speed / 10, 1, "cpu", "float32") for speed in speeds])

    rows = [make_row("a", "ours", 9000, 1000, 2000), make_row("a", PEER, 800), make_row("a", PLAIN_PORT, 100)]
    lines = format_speed_table([*rows, make_row("b", "ours", 60), make_row("b", PLAIN_PORT, 20)]).splitlines()
    assert lines[2] == "| a | ours | cpu, float32 | 2,000 | 1,000 to 9,000 | 20.00 | 2.50 | 3.0 | 900 |"
    assert lines[5] == "| b | ours | cpu, float32 | 60 |  | 3.00 |  | 3.0 | 6 |"


def test_flags_reach_the_right_contenders(monkeypatch):
    monkeypatch.setattr(cli, "count_usable_cores", lambda: 8)
    args = cli.Args(["simple_spread", "cooperative_pong"], peer=True, also=["--seed 2"], jobs=[1, 4], num_envs=8, cuda=False)
    commands = {(row.env_id, row.name): " ".join(row.command) for row in cli.plan_rows(args, ["--xi", "0.1"])}
    assert len(commands) == 11
    for (env_id, name), command in commands.items():
        assert "--num-envs 8 --no-cuda" in command
        assert ("--xi 0.1" in command) == name.startswith("ours")
        assert ("--seed 2" in command) == ("--seed 2" in name)
        assert ("--threads 2" in command) == name.endswith("4 jobs")
        assert ("_pixel.py" in command) == (env_id == "cooperative_pong" and name != PLAIN_PORT)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env-id", "chess"], "not 'chess'"),
        (["--env-id", "simple_tag"], "equal observations"),
        (["--env-id", "pong", "--peer"], "simple_spread only"),
        (["--num-envs", "6"], "multiple of 4"),
        (["--score", "-39"], "--no-baseline"),
        (["--jobs", "1", "0"], "--jobs"),
        (["--seconds", "nan"], "--seconds"),
        (["--json", "no/such/directory.json"], "--json"),
        (["--also=--exp-name 'open"], "cannot read"),
        (["--algorithms", "sarsa"], "'sarsa' is unknown"),
        (["--algorithms", "all", "--peer"], "takes only"),
    ],
)
def test_bad_input_is_refused_in_one_line(flags, message, capsys):
    assert cli.main(flags) == 1 and message in read_error_line(capsys)


@pytest.mark.slow
def test_a_baselines_speed_counts_the_env_workers_cpu_time(capsys, monkeypatch):
    readings = iter([0] * 20)  # only the worker's time can end the loop; without it the test fails rather than hangs
    monkeypatch.setattr(baselines.time, "process_time", lambda: next(readings))
    assert cli.main(shlex.split("--algorithms MAPPO --env-id mpe2.simple_tag_v4 --seconds 0.05 -- --num-steps 10")) == 0
    assert 100 < float(capsys.readouterr().out.split()[1].replace(",", "")) < 100_000


@pytest.mark.slow
def test_script_runs_from_another_directory(tmp_path):
    flags = "--no-baseline --no-cuda --num-envs 4 --repeats 1 --seconds 0 --json out.json"
    script_flags = "--num-steps 32 --actor-size 8 --critic-size 8 --threads 1"
    command = [sys.executable, ROOT / "scripts/benchmark.py", *f"{flags} -- {script_flags}".split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert f"| {row['timings'][0]['timesteps_per_second']:,.0f} |" in result.stdout
    assert os.listdir(tmp_path) == ["out.json"]


@pytest.mark.parametrize("env_id", ["simple_spread", "lbforaging:Foraging-8x8-2p-2f-v3"])
@pytest.mark.slow
def test_the_bare_env_continues_through_episode_ends(env_id, tmp_path):
    assert bare_env.main(f"--env-id {env_id} --num-envs 1 --total-timesteps 400 --run-dir {tmp_path}".split()) == 0
    assert [update.step for update in read_updates(tmp_path)] == [200, 400]


@pytest.mark.slow
def test_plain_port_envs_all_differ_across_workers_and_seeds(monkeypatch):
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context("fork").Process)  # imports nothing again
    starts = set()
    for seed in (1, 2):
        with closing(make_vector_env("simple_spread", 4, seed, workers=2)) as envs:
            starts |= {obs.tobytes() for obs in envs.reset()[0]}
    assert len(starts) == 2 * 4 * 2


@pytest.mark.parametrize(
    ("env_id", "shape"),
    [
        ("simple_reference", (84,)),
        pytest.param("space_invaders", (512,), marks=pytest.mark.exhaustive),
        pytest.param("cooperative_pong", (84, 84, 4), marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_plain_port_trains_on_each_kind_of_env(env_id, shape, tmp_path):
    args = plain_port.Args(tmp_path, total_timesteps=8, num_envs=4, num_steps=2, actor_size=8, critic_size=8, cuda=False)
    with closing(make_vector_env(env_id, args.num_envs, args.seed, workers=1)) as envs:
        obs = envs.reset()[0]
        assert obs.shape == (8, *shape) and obs.any()
        plain_port.train(args, envs)
    assert [update.step for update in read_updates(tmp_path)] == [8]


@pytest.fixture
def agent(tmp_path):
    """A small plain port agent, holding a rollout that has episode ends and a non-zero initial hidden state."""
    torch.manual_seed(0)
    agent = plain_port.Agent(
        plain_port.Args(tmp_path, num_envs=4, num_steps=6, actor_size=8, critic_size=4), torch.zeros(4, 48), 5
    )
    for parameter in agent.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    for step in [*range(6), *range(6)]:
        agent.act(step, torch.randn(4, 48), (torch.rand(4) < 0.3).float())
    agent.rewards.normal_()
    return agent


def test_plain_port_replays_its_rollout(agent):
    env_indices = torch.tensor([3, 1])
    policy, values = agent.evaluate_rollout(env_indices)
    torch.testing.assert_close(policy.log_prob(agent.actions[:, env_indices]), agent.logprobs[:, env_indices])
    torch.testing.assert_close(values, agent.values[:, env_indices])


def test_plain_port_favours_the_rewarded_action(agent):
    def get_probability():
        return agent.evaluate_rollout(torch.arange(4))[0].log_prob(agent.actions)[agent.actions == 2].exp().mean()

    agent.episode_start[1:] = 1  # episodes of one step, so that a reward is credited to its own action only
    before = get_probability()
    agent.logprobs = agent.evaluate_rollout(torch.arange(4))[0].log_prob(agent.actions).detach()
    agent.rewards = 10.0 * (agent.actions == 2)
    agent.learn(torch.zeros(4, 48), torch.ones(4), learning_rate=1e-3)
    assert get_probability() > 1.02 * before


@pytest.mark.slow
def test_peer_env_matches_mpe2(peer):
    reference_env, step, rng = make_env("simple_spread"), peer.jax.jit(peer.jax_spread.step), np.random.default_rng(0)
    collisions = 0
    for seed in range(6):
        obs, _ = reference_env.reset(seed=seed)
        world = reference_env.unwrapped.world
        env_state = peer.jax_spread.make_initial_state(
            *(np.float32([e.state.p_pos for e in group]) for group in (world.agents, world.landmarks))
        )
        while reference_env.agents:
            np.testing.assert_allclose(env_state.obs, np.stack(list(obs.values())), atol=1e-3)
            gap = np.asarray(env_state.position[1] - env_state.position[0])
            collisions += np.linalg.norm(gap) < 0.3
            axis = np.abs(gap).argmax()
            actions = np.array([1 + 2 * axis + (gap[axis] > 0), rng.integers(5)])  # the first agent chases the second
            obs, expected_rewards, *_ = reference_env.step(dict(zip(reference_env.agents, actions.tolist())))
            env_state, rewards, done = step(peer.jax.random.key(seed), env_state, actions)
            np.testing.assert_allclose(rewards.clip(-1, 1), list(expected_rewards.values()), atol=1e-3)
            assert done == (not reference_env.agents)
        assert env_state.time == 0 and not env_state.obs[:, :36].any()
    assert collisions > 5


@pytest.mark.slow
def test_peer_and_plain_port_agree_on_advantages_loss_and_gradients(peer, agent, tmp_path):
    def get_weights(network, field):
        gru, head = network.gru, network.head
        in_order = gru.weight_ih_l0, gru.bias_ih_l0, gru.weight_hh_l0, gru.bias_hh_l0, head.weight, head.bias
        return peer.Network(*(getattr(parameter, field).numpy().T for parameter in in_order))

    agent.logprobs += 0.2 * torch.randn(6, 4)  # so that both clips come into play
    agent.values += 0.2 * torch.randn(6, 4)
    advantages = agent.compute_advantages(torch.zeros(4, 48), torch.ones(4))
    loss = agent.compute_loss(torch.arange(4), advantages)
    loss.backward()

    first, done = agent.episode_start.bool(), torch.cat([agent.episode_start[1:], torch.ones(1, 4)]).bool()
    batch = peer.Transition(
        *(x.numpy() for x in (agent.obs, first, agent.actions, agent.logprobs, agent.values, agent.rewards, done))
    )
    in_chunks = peer.jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), batch)
    np.testing.assert_allclose(peer.compute_gae(in_chunks, np.ones(4, np.float32)).reshape(6, 4), advantages, atol=1e-5)

    networks, expected = (peer.Pair(get_weights(agent.actor, f), get_weights(agent.critic, f)) for f in ("data", "grad"))
    states = peer.Pair(*(state[0].numpy() for state in agent.initial_hidden_states))
    args = peer.Args(tmp_path, precision="float32")
    peer_loss = partial(peer.compute_loss, args=args, hidden_states=states, batch=batch, advantages=advantages.numpy())
    value, gradients = peer.jax.jit(peer.jax.value_and_grad(peer_loss))(networks)
    assert float(value) == pytest.approx(loss.item(), abs=1e-5)
    peer.jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), gradients, expected)
    annealed = peer.Args(tmp_path, precision="float32", ent_coef=4 * args.ent_coef, anneal_ent_coef=True)
    assert float(peer.jax.jit(partial(peer_loss, args=annealed, progress=0.75))(networks)) == pytest.approx(
        loss.item(), abs=1e-5
    )


@pytest.mark.slow
def test_peer_env_matches_the_dissertations(peer):
    recorded, step = np.load(ROOT / "tests/data/simple_spread_v2.npz"), peer.jax.jit(partial(peer.jax_spread.step, v2=True))
    for n in range(recorded["seen"].shape[1]):
        observations = recorded["seen"][:, n].reshape(-1, 2, 12)
        env_state = peer.jax_spread.make_initial_state(
            observations[0, :, 2:4], observations[0, 0, 2:4] + observations[0, 0, 4:8].reshape(2, 2), frames=1
        )
        for t in range(25):
            np.testing.assert_allclose(env_state.obs, observations[t], atol=1e-3)
            env_state, rewards, _ = step(peer.jax.random.key(0), env_state, recorded["actions"][t, n].astype(int))
            np.testing.assert_allclose(rewards, recorded["rewards"][t, n], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", pytest.param("--recurrent-critic --no-critic-context", marks=pytest.mark.exhaustive)])
def test_under_the_tuned_recipe_the_peers_update_matches_the_scripts(flags, peer, tmp_path):
    """Start from the script's agent's weights and rollouts, with one minibatch, since the two shuffle differently."""
    assert {name: value for name, value in ram.TUNED.items() if name not in ("regulariser", "recipe_version")} == common.TUNED
    sizes = {"num_envs": 4, "num_steps": 32, "bptt_steps": 8, "actor_size": 24, "critic_size": 16, "num_minibatches": 1}
    changes = {"recurrent_critic": True, "critic_context": False} if flags else {}
    args = peer.Args(tmp_path, 10**9, **common.TUNED | sizes | changes | {"update_epochs": 2, "precision": "float32"})

    def get_weights(agent):
        empty = SimpleNamespace(weight=torch.zeros(0), bias=torch.zeros(0))
        layers = [
            (
                *((net.input, net.recurrent) if isinstance(net, ram.Network) else (net.hidden, empty)),
                net.head,
                net.encoder.linear,
            )
            for net in (agent.actor, agent.critic)
        ]
        return peer.Pair(
            *(
                peer.Network(*(p.detach().numpy().T.copy() for x in network_layers for p in (x.weight, x.bias)))
                for network_layers in layers
            )
        )

    with open_team(f"--recipe tuned --num-minibatches 1 {flags}") as team:
        script_agent, buffer = team.agents[0], team.agents[0].buffer
        peer_agent = peer.jax.jit(partial(peer.make_agent, args))(peer.jax.random.key(0))._replace(
            networks=get_weights(script_agent)
        )
        learn = peer.jax.jit(partial(peer.learn, args))
        for _ in range(2):
            team.collect_rollout()
            critic_state = copy.deepcopy(script_agent.critic.state_dict())
            script_agent.estimate_advantages(), script_agent.shift_logprobs()
            values = script_agent.value_normaliser(buffer.values)
            stored = (
                buffer.obs[:-1, :, 0],
                ~buffer.keep[:-1],
                buffer.actions,
                buffer.logprobs,
                values,
                buffer.rewards,
                ~buffer.keep[1:],
                *([buffer.contexts[:-1]] if args.critic_context else []),
            )
            transitions = peer.Transition(*(x.unflatten(0, (4, 8)).numpy() for x in stored))
            starts = peer.Pair(buffer.actor_hidden_states.numpy(), buffer.critic_hidden_states[:-1:8].numpy())
            peer_agent = peer_agent._replace(
                hidden_states=peer.Pair(
                    script_agent.player.actor_hidden_state.numpy(), script_agent.critic_hidden_state.numpy()
                )
            )
            next_context = buffer.contexts[-1].numpy() if args.critic_context else None
            peer_agent = peer.jax.block_until_ready(
                learn(peer_agent, peer.jax.random.key(0), starts, transitions, buffer.obs[-1, :, 0].numpy(), next_context)
            )
            # The update runs the critic over this rollout again.
            script_agent.critic_hidden_state.copy_(buffer.critic_hidden_states[0])
            script_agent.context.copy_(buffer.contexts[0])
            script_agent.critic.load_state_dict(critic_state)
            script_agent.update(args.learning_rate)
            peer.jax.tree.map(
                partial(np.testing.assert_allclose, atol=args.learning_rate / 10),
                peer_agent.networks,
                get_weights(script_agent),
            )
