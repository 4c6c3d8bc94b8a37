"""load_policy in a user's own loop over the real environments, against evaluation's play in the batched ones."""

import importlib
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from evaluation_envs import Buttons, Levers
from evaluation_support import (
    edit_actors,
    evaluate,
    get_means,
    make_env_seeds,
    mark_exhaustive,
    run_fixture,  # noqa: F401
    set_logits,
    train_baseline,
    write_edited_copy,
)
from mpe2 import simple_reference_v3, simple_spread_v4
from pettingzoo.utils import parallel_to_aec
from toy_envs import Ragged, Toy
from training_support import BATCH, ENV, pixel, ram, train

from decentralised_ppo import load_policy
from decentralised_ppo.baselines import mappo, qmix
from decentralised_ppo.errors import Stop
from decentralised_ppo.evaluation.match_runner import MatchRunner
from decentralised_ppo.games import make_games
from decentralised_ppo.games.roms import get_rom_directory
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.training import Hardware

TOY = "--env-id toy_envs --threads 1"
SHORT = "--num-envs 1 --num-steps 16 --update-epochs 1 --total-timesteps 16"
REPLAY = "--learning-starts 40 --train-every 20 --minibatch-size 4"
NOISE = {"a": np.ones(3, np.float32), "b": -np.ones(3, np.float32)}


def randomise_head(run_directory):
    """Makes each action depend on all that the agent has seen, and not on the noise alone."""
    generator = torch.Generator().manual_seed(0)
    edit_actors(run_directory, lambda _, actor: actor["head.weight"].normal_(std=3, generator=generator))
    return run_directory


def randomise_baseline(run_directory):
    checkpoint, generator = torch.load(run_directory / "checkpoint.pt"), torch.Generator().manual_seed(0)
    for name, weight in checkpoint["networks"].items():
        if name.startswith("policy.") and weight.dim() > 1:
            weight.normal_(std=2 / weight.shape[-1] ** 0.5, generator=generator)
    torch.save(checkpoint | {"probe": None}, run_directory / "checkpoint.pt")
    return run_directory


def play_parallel(policy, env, seed):
    """Returns each step's actions, and the scores."""
    observations, infos = env.reset(seed=seed)
    moves, scores = [], Counter()
    while env.agents:
        moves.append(policy.act({agent: observations[agent] for agent in env.agents}, infos))
        observations, rewards, _, _, infos = env.step(moves[-1])
        scores.update(rewards)
    return moves, scores


def play_turns(policy, env, seed):
    env.reset(seed=seed)
    moves, scores = [], Counter()
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, info = env.last()
        scores[agent] += reward
        if terminated or truncated:
            env.step(None)
        else:
            moves.append(policy.act({agent: observation}, {agent: info}))
            env.step(moves[-1][agent])
    return moves, scores


def play_gymnasium(policy, env, seed):
    observations, _ = env.reset(seed=seed)
    moves, scores, done = [], Counter(), False
    while not done:
        moves.append(policy.act(dict(zip(policy.agents, observations))))
        observations, rewards, terminated, truncated, _ = env.step(tuple(moves[-1].values()))
        scores.update(dict(zip(policy.agents, rewards)))
        done = terminated or truncated
    return moves, scores


@pytest.fixture
def evaluate_episode(monkeypatch):
    """Evaluates one episode. Returns the action numbers of each step's movers, and the scores."""
    moves, act = [], MatchRunner.select_actions

    def record_actions(runner, teams, step, *more):
        actions = act(runner, teams, step, *more)
        moves.append({seat.name: actions[0, seat.number].tolist() for seat in runner.seats if step.present[0, seat.number]})
        return actions

    def play(seed, kind):
        moves.clear()
        (match,) = evaluate(f"runs --episodes 1 --random-steps 0 --threads 1 --seed {seed} --actions {kind}")["matches"]
        return list(moves), get_means(match["scores"])

    monkeypatch.setattr(MatchRunner, "select_actions", record_actions)
    return play


def play_both_ways(policy, evaluate_episode, make_env, loop):
    """The moves of each way to play, in a greedy episode and then a sampled one. Their scores must agree."""
    for seed, kind in enumerate(("greedy", "sampled")):
        expected, expected_scores = evaluate_episode(seed, kind)
        policy.greedy = kind == "greedy"
        policy.reset(seed)
        moves, scores = loop(policy, make_env(), make_env_seeds(1, seed)[0])
        assert [scores[agent] for agent in policy.agents] == pytest.approx(expected_scores, rel=1e-5)
        yield moves, expected


def make_invaders(make, obs_type):
    return pettingzoo.make(
        make, "atari/space_invaders", max_cycles=160, obs_type=obs_type, auto_rom_install_path=get_rom_directory(None)
    )


INVADERS = "--env-id space_invaders --env-kwargs max_cycles=160"
FORAGING = "lbforaging:Foraging-5x5-2p-1f-v3"
ENVS = {
    "spread": ("", ram, lambda: simple_spread_v4.parallel_env(N=2), play_parallel),
    "tuned": ("--recipe tuned --frame-skip 3", ram, lambda: simple_spread_v4.parallel_env(N=2), play_parallel),
    "ram": (INVADERS, ram, lambda: make_invaders("parallel", "ram"), play_parallel),
    "screens": (f"{INVADERS} --encoder-size 8", pixel, lambda: make_invaders("parallel", "grayscale_image"), play_parallel),
    "paddles": (
        "--env-id cooperative_pong --env-kwargs max_cycles=30",
        pixel,
        lambda: pettingzoo.make("parallel", "butterfly/cooperative_pong", max_cycles=30, render_mode="rgb_array"),
        play_parallel,
    ),
    "turns": ("--env-id connect_four", ram, lambda: pettingzoo.make("aec", "classic/connect_four"), play_turns),
    "gymnasium": (f"--env-id {FORAGING}", ram, lambda: gymnasium.make(FORAGING, disable_env_checker=True), play_gymnasium),
}


@pytest.mark.parametrize("name", mark_exhaustive(ENVS, keep=["tuned", "screens", "turns"]))
@pytest.mark.slow
def test_a_users_loop_makes_the_moves_that_evaluation_makes(run, evaluate_episode, name):
    flags, script, make, loop = ENVS[name]
    policy = load_policy(randomise_head(run(f"{flags} --threads 1 {SHORT}", script)))
    skip = policy.frame_skip
    assert skip == {"tuned": 3, "ram": 4, "screens": 4}.get(name, 1)
    for moves, expected in play_both_ways(policy, evaluate_episode, make, loop):
        assert moves == [move for move in expected for _ in range(skip)][: len(moves)]
        assert len(moves) > skip * (len(expected) - 1)
    assert len({action for move in moves for action in move.values()}) > 1


@pytest.mark.parametrize(
    ("flags", "script", "env"),
    [
        # Masks in observations and infos, an agent that leaves, and with a frame skip a held action that becomes masked.
        pytest.param("--env-id toy_envs:Ragged", ram, Ragged, marks=pytest.mark.exhaustive),
        ("--env-id toy_envs:Ragged --frame-skip 3", ram, Ragged),
        pytest.param("--env-id evaluation_envs:Buttons", pixel, Buttons, marks=pytest.mark.exhaustive),
        ("--env-id evaluation_envs:Levers --frame-skip 2 --action-bins 5", ram, Levers),
        ("--env-id evaluation_envs:Buttons --frame-skip 3 --encoder-size 8", pixel, Buttons),
    ],
)
@pytest.mark.slow
def test_masks_joint_actions_and_mixed_inputs_score_as_in_evaluation(run, evaluate_episode, flags, script, env):
    policy = load_policy(randomise_head(run(f"{flags} --threads 1 {SHORT}", script)))
    for moves, _ in play_both_ways(policy, evaluate_episode, env, play_parallel):
        assert all(env().action_space(agent).contains(action) for move in moves for agent, action in move.items())


@pytest.mark.parametrize(
    "algorithm",
    mark_exhaustive(
        ["mappo rmappo --bptt-steps 5", f"dqn dron {REPLAY}", f"qmix qmix {REPLAY}", "coma commnet", f"maddpg maddpg {REPLAY}"],
        keep=[f"dqn dron {REPLAY}", "coma commnet"],  # these read the other agents' actions and observations
    ),
)
@pytest.mark.slow
def test_baselines_make_the_moves_that_evaluation_makes(run, evaluate_episode, algorithm):
    family, flags = algorithm.split(maxsplit=1)
    run_directory = train_baseline(
        "runs/0", importlib.import_module(f"decentralised_ppo.baselines.{family}"), f"--algorithm {flags}"
    )
    for moves, expected in play_both_ways(
        load_policy(randomise_baseline(run_directory)), evaluate_episode, simple_reference_v3.parallel_env, play_parallel
    ):
        assert moves == expected


@pytest.mark.slow
def test_a_baseline_waits_for_its_turn_as_it_did_in_training(run, evaluate_episode):
    flags = "--algorithm rmappo --bptt-steps 5 --env-id connect_four --threads 1 --num-envs 2 --num-steps 50"
    run_directory = randomise_baseline(train_baseline("runs/0", mappo, flags))
    for moves, expected in play_both_ways(load_policy(run_directory), evaluate_episode, ENVS["turns"][2], play_turns):
        assert moves == expected

    args, networks = mappo.parse_args([*flags.split(), "--no-cuda"]), torch.load(run_directory / "checkpoint.pt")["networks"]
    with closing(make_games(args.game_spec())) as games:
        team = mappo.Team(args, games, Hardware(args))
        step = games.reset(make_env_seeds(1, 0) * args.num_envs)
        players = team.load_players(team.args, networks, step, games.num_actions)
        for move in evaluate_episode(0, "greedy")[0]:
            players.actions = players.observe(step)[0].argmax(-1)
            assert players.actions[0, step.present[0]].tolist() == list(move.values())
            step = games.step(players.actions)


@pytest.mark.parametrize("kind", [pytest.param("script", marks=pytest.mark.exhaustive), "baseline"])
@pytest.mark.slow
def test_agents_asked_one_at_a_time_act_as_they_do_together(run, kind):
    env = "--env-id toy_envs --env-kwargs length=24 --adapter-rules 1 --frame-skip 2 --threads 1"
    if kind == "script":
        run_directory = randomise_head(run(env))
    else:
        run_directory = randomise_baseline(train_baseline("qmix", qmix, f"--algorithm qmix {REPLAY} {env}"))
    policy, toy = load_policy(run_directory, greedy=True), Toy(length=24)
    together, _ = play_parallel(policy, toy, 5)
    policy.reset()
    toy.render_mode = None
    apart, _ = play_turns(policy, parallel_to_aec(toy), 5)
    assert [first | second for first, second in zip(apart[::2], apart[1::2])] == together
    assert len({move["a"] for move in together}) > 1


@pytest.mark.slow
def test_reset_clears_all_memories_or_one(run):
    policy, random = load_policy(randomise_head(run(TOY)), greedy=True), np.random.default_rng(0)
    observations = [dict(zip("ab", random.normal(size=(2, 3)))) for _ in range(20)]

    def get_actions(agent, forget):
        policy.reset()
        return [(forget(), policy.act(observation)[agent])[1] for observation in observations]

    remembering, forgetting = get_actions("b", lambda: None), get_actions("b", policy.reset)
    assert remembering != forgetting
    assert get_actions("b", lambda: policy.reset(agent="a")) == remembering
    assert get_actions("b", lambda: policy.reset(agent="b")) == forgetting


@pytest.mark.slow
def test_samples_follow_the_policy_and_only_a_seed_repeats_them(run):
    set_logits(run_directory := run(TOY), *[np.log([0.5, 0.1, 0.4])] * 2)

    def sample(count=60, **options):
        policy = load_policy(run_directory, **options)
        return [policy.act(NOISE)["a"] for _ in range(count)]

    before = torch.get_rng_state()
    assert np.bincount(sample(500, seed=0)) / 500 == pytest.approx([0.5, 0.1, 0.4], abs=0.06)
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert set(sample(greedy=True)) == {0}
    assert sample(seed=1, frame_skip=2)[::2] == sample(30, seed=1)
    assert torch.equal(torch.get_rng_state(), before), "the user's own random numbers are left alone"


@pytest.mark.slow
def test_a_copy_and_its_snapshots_follow_evaluations_rules_of_trust(run):
    for action, flags in ((1, f"--stop-at {BATCH}"), (2, "")):
        write_edited_copy(
            "mine.py", ("PolicyOutput((logits + noise).argmax(-1),", f"PolicyOutput(torch.full((len(logits),), {action}),")
        )
        assert train(Path("mine"), f"{TOY} --snapshots 2 {flags}", 2, load_script(Path("mine.py"))) == 0
    with pytest.raises(Stop, match="script='PATH'.*trust_scripts=True"):
        load_policy("mine")
    assert load_policy("mine", script="mine.py").act(NOISE) == {"a": 2, "b": 2}
    assert load_policy("mine", trust_scripts=True, snapshot=BATCH).act(NOISE) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: load_policy("runs"), "give the directory of one run"),
        (lambda: load_policy("runs/0", snapshot=128), "no snapshots"),
        (lambda: load_policy("runs/0", snapshot="all"), "snapshot must be a whole number"),
        (lambda: load_policy("runs/0", frame_skip=0), "frame_skip must be"),
        (lambda: load_policy("runs/0").reset(-1), "seed must be"),
        (lambda: load_policy("runs/0").act((NOISE, {})), "observations must be a dict by agent"),
        (lambda: load_policy("runs/0").act(NOISE, [{}, {}]), "infos must be a dict by agent"),
        (lambda: load_policy("runs/0").act({"c": NOISE["a"]}), "'c' is not an agent of this run; its agents are 'a', 'b'"),
        (lambda: load_policy("runs/0").act({"b": np.zeros(12)}), r"b an observation of shape \(12,\).*\(3,\)"),
        (lambda: load_policy("runs/0").act({"b": np.full(3, np.nan)}), "NaN"),
        (lambda: load_policy("runs/0").act({"b": "text"}), "could not convert"),
        (lambda: load_policy("runs/0").act(NOISE, {"a": {"action_mask": [1, 1]}}), "action_mask of 2 values"),
    ],
)
def test_a_mistake_gets_a_clear_error(run, call, message):
    run(TOY)
    with pytest.raises(Stop, match=message):
        call()


@pytest.mark.slow
def test_the_package_loads_torch_only_for_load_policy():
    code = "import sys, decentralised_ppo; assert 'torch' not in sys.modules; assert not hasattr(decentralised_ppo, 'other')"
    subprocess.run([sys.executable, "-c", code], env=ENV, check=True)
