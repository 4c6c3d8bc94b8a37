"""Runs on EnvPool's tasks and on the matrix games, through the commands that users type."""

import csv
import json

import envpool
import numpy as np
import pytest
from evaluation_support import evaluate, run_fixture  # noqa: F401
from PIL import Image
from training_support import is_same_run, pixel, ram, read_error_line, read_run_config, train, train_until

from decentralised_ppo import load_policy
from decentralised_ppo.baselines.cli import main as train_baseline
from decentralised_ppo.games.adapters import envpool_replay
from decentralised_ppo.games.matrix import MATRIX_GAMES
from decentralised_ppo.sweep.cli import main as sweep
from decentralised_ppo.training.check_env import main as check_env

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

SMAX, HANABI = "envpool:JaxMARL/HeuristicEnemySMAX/3m", "envpool:PettingZoo/Classic/Hanabi-v5"
SHORT = "--env-kwargs max_episode_steps=40"
OVERCOOKED = f"envpool:JaxMARL/overcooked/cramped_room {SHORT}"
OTHER_LAYOUTS = ("asymm_advantages", "coord_ring", "forced_coord", "counter_circuit")


def read_episodes(run_directory):
    with (run_directory / "episodes.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("env", "script", "info_column"),
    [
        (OVERCOOKED, ram, None),
        *(pytest.param(OVERCOOKED.replace("cramped_room", name), ram, None, marks=exhaustive) for name in OTHER_LAYOUTS),
        pytest.param(SMAX, ram, "info_battle_won", marks=exhaustive),
        pytest.param(SMAX.replace("3m", "2s3z"), ram, "info_battle_won", marks=exhaustive),
        pytest.param(HANABI, ram, "info_score", marks=exhaustive),
        pytest.param("envpool:JaxMARL/coin_game --env-kwargs num_outer_steps=3", ram, None, marks=exhaustive),
        pytest.param("envpool:PettingZoo/SISL/Multiwalker-v10 " + SHORT, ram, None, marks=exhaustive),
        pytest.param(f"envpool:MeltingPot/coins {SHORT} --frame-stack 1 --update-epochs 1", pixel, None, marks=exhaustive),
        pytest.param("prisoners_dilemma", ram, "info_optimal", marks=exhaustive),
    ],
)
def test_a_task_trains_resumes_and_evaluates(env, script, info_column, tmp_path, monkeypatch):
    monkeypatch.setattr(envpool_replay, "MAX_POOL_CALLS", 35)  # so that a checkpoint follows a change of pool
    monkeypatch.chdir(tmp_path)
    flags, whole, resumed = f"--env-id {env} --threads 1", tmp_path / "whole", tmp_path / "resumed"
    assert train(whole, flags, 3, script) == 0
    train_until(2, resumed, flags, 3, script)
    assert train(resumed, flags, 3, script) == 0
    assert is_same_run(whole, resumed) and not read_run_config(resumed)["inexact_resumes"]
    assert "envpool" not in env or envpool.__version__ in json.dumps(read_run_config(whole)["versions"])
    assert (episodes := read_episodes(whole)) and (not info_column or all(row[info_column] for row in episodes))
    first, second = (evaluate(f"{path} --episodes 2 --threads 1")["matches"] for path in (whole, resumed))
    assert first == second and first[0]["episodes"] == 2


def test_overcooked_is_shaped_for_half_of_a_run_and_its_score_is_not(run):
    run_directory = run(f"--env-id {OVERCOOKED} --threads 1", updates=5)
    assert read_run_config(run_directory)["settings"]["shaping_timesteps"] == 320
    episodes = read_episodes(run_directory)
    shaping = [sum(float(row[f"return_agent_{n}"]) - float(row[f"score_agent_{n}"]) for n in range(2)) for row in episodes]
    assert max(shaping[:8]) > 0 and not any(shaping[8:]) and {float(row["score_agent_0"]) % 20 for row in episodes} == {0}


def test_runs_cross_play_and_are_filmed(run):
    paths = [run(f"--env-id {SMAX} --threads 1 --seed {seed}") for seed in (1, 2)]
    result = evaluate(f"{paths[0]} {paths[1]} --cross-play --no-random --episodes 2 --threads 1")
    assert len(result["matches"]) > 2
    evaluate(f"{run(f'--env-id {OVERCOOKED} --threads 1', updates=5)} --episodes 1 --threads 1 --video play.gif")
    with Image.open("play.gif") as video:
        assert video.size == (160, 128) and video.n_frames > 10


def test_a_loaded_policy_plays_legal_moves_in_envpool_itself(run):
    policy = load_policy(run(f"--env-id {HANABI} --threads 1"), seed=1)
    pool = envpool.make_gymnasium(HANABI.removeprefix("envpool:"), num_envs=1)
    (observations, info), terminated = pool.reset(), [False]
    while not terminated[0]:
        player = info["current_player"][0]
        agent, mask = policy.agents[player], info["players"]["action_mask"][player]
        action = policy.act({agent: observations[player]}, {agent: {"action_mask": mask}})[agent]
        assert mask[action]
        observations, _, terminated, _, info = pool.step(np.array([action]))
    assert info["elapsed_step"] >= 3


@pytest.mark.parametrize(
    "env_id", [SMAX, "climbing", *(pytest.param(each, marks=exhaustive) for each in (HANABI, *list(MATRIX_GAMES)[1:]))]
)
def test_the_check_passes(env_id, capsys):
    assert check_env([env_id, "--seconds", "0.05"]) == 0
    output = capsys.readouterr().out
    assert "a seed repeats" in output and "is exact" in output and f"--env-id {env_id}" in output


@pytest.mark.parametrize("algorithm", ["qmix", *(pytest.param(each, marks=exhaustive) for each in ("mappo", "dqn", "coma"))])
def test_a_baseline_trains_on_smax(algorithm, tmp_path):
    flags = f"--algorithm {algorithm} --env-id {SMAX} --no-cuda --threads 1 --num-envs 4 --num-steps 32 --total-timesteps 256"
    flags += " --learning-starts 100 --minibatch-size 4" * (algorithm in ("qmix", "dqn"))
    assert train_baseline([*flags.split(), "--run-dir", str(tmp_path / "run")]) == 0
    assert len(read_episodes(tmp_path / "run")) > 4


@exhaustive
def test_a_sweep_trains_each_seed(tmp_path):
    flags = f"seeds {SMAX} --out {tmp_path}/study --methods base --seeds 1 2 --jobs 1 -- --no-cuda --total-timesteps 1024"
    assert sweep(flags.split()) == 0
    assert [read_run_config(path.parent)["status"] for path in tmp_path.glob("study/**/config.json")] == ["finished"] * 2


def test_an_unknown_task_makes_no_directory(tmp_path, capsys):
    assert train(tmp_path / "run", "--env-id envpool:JaxMARL/coin_gme") != 0
    assert "try envpool:JaxMARL/coin_game" in read_error_line(capsys) and not (tmp_path / "run").exists()
