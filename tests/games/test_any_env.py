"""Training on the libraries' environments, and on a user's own."""

import json
import multiprocessing
import re
import sys

import numpy as np
import pandas as pd
import pytest
from case_selection import mark_exhaustive, mark_exhaustive_except
from training_support import ROOT, pixel, ram, read_error_line, train

from decentralised_ppo.training import check_env

MPE = "simple simple_adversary simple_crypto simple_formation simple_line simple_push simple_reference simple_speaker_listener"
MPE += " simple_tag simple_world_comm collect_treasure"
ENVS = [(ram, name) for name in MPE.split()] + [(ram, "simple_spread --env-kwargs N=3")]
ENVS += [(ram, name) for name in ("entombed_cooperative", "warlords", "quadrapong", "combat_tank", "maze_craze")]
ENVS += [(ram, "knights_archers_zombies"), (ram, "pursuit"), (ram, "rps"), (ram, "toy_envs:Ragged")]
ENVS += [(ram, name) for name in ("connect_four", "leduc_holdem", "CartPole-v1", "rware:rware-tiny-2ag-v2")]
ENVS += [(ram, "lbforaging:Foraging-8x8-2p-2f-coop-v3")]
ENVS += [(pixel, "boxing"), (pixel, "entombed_cooperative"), (pixel, "toy_envs:Screen")]
ENVS += [(pixel, "pistonball --env-kwargs continuous=false n_pistons=4")]
ENVS += [(pixel, "knights_archers_zombies --env-kwargs obs_method=image num_knights=1 num_archers=1")]
# One of each kind: MPE, four-player Atari, masks, turns, one agent, Foraging and a tuple of agents. Colours has images.
DEFAULT_ENVS = [(ram, name) for name in ("simple_crypto", "quadrapong", "toy_envs:Ragged", "connect_four", "CartPole-v1")]
DEFAULT_ENVS += [(ram, "lbforaging:Foraging-8x8-2p-2f-coop-v3"), (ram, "rware:rware-tiny-2ag-v2")]


def test_the_list_holds_every_mpe2_env():
    from mpe2.all_modules import mpe_environments

    assert {re.sub(r".*/|_v\d+", "", name) for name in mpe_environments} == {*MPE.split(), "simple_spread"}


@pytest.mark.slow
@pytest.mark.parametrize(("script", "env_arguments"), mark_exhaustive_except(ENVS, *DEFAULT_ENVS))
def test_it_trains(script, env_arguments, tmp_path):
    flags = f"--env-id {env_arguments} --num-envs 2 --num-steps 32 --total-timesteps 192 --update-epochs 1"
    flags += " --num-steps 8 --total-timesteps 48 --encoder-size 16" * (script is pixel)
    assert train(tmp_path, flags, script=script) == 0
    updates = pd.read_csv(tmp_path / "updates.csv")
    agents = json.loads((tmp_path / "config.json").read_text())["agents"]
    assert len(updates) == 3 and np.isfinite(updates.to_numpy()).all()
    assert all((updates[f"actor_grad_norm_{agent}"] > 0).all() for agent in agents)


@pytest.mark.slow
def test_an_env_that_needs_memory_is_learned(tmp_path):
    flags = "--env-id toy_envs:Recall --frame-stack 1 --num-envs 8 --num-steps 40 --bptt-steps 20 --learning-rate 1e-2"
    assert train(tmp_path, f"{flags} --clip-coef 0.2 --update-epochs 4 --total-timesteps 5120") == 0
    episodes = pd.read_csv(tmp_path / "episodes.csv")[["return_a", "return_b"]]
    assert (episodes[:128].mean() < 0.5).all() and (episodes[-200:].mean() > 0.9).all()


@pytest.mark.slow
@pytest.mark.parametrize(("update_count", "min_return"), [(10, 1.75), *mark_exhaustive((25, 2.5))])
def test_turns_late_rewards_and_a_small_image_beside_a_vector_are_learned(update_count, min_return, tmp_path):
    flags = "--env-id user_envs:Colours --recipe tuned --encoder-size 32 --num-envs 8 --num-steps 16 --gamma 0.5"
    assert train(tmp_path, f"{flags} --learning-rate 3e-3 --no-anneal-lr", updates=update_count, script=pixel) == 0
    episodes = pd.read_csv(tmp_path / "episodes.csv")[["return_a", "return_b"]]
    assert (episodes[:40].mean() < 1.5).all() and (episodes[-40:].mean() > min_return).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"ZeroDivisionError: the toy broke \(.*toy_envs.py:\d+\)"),
        ("unpicklable", "RuntimeError.*the toy broke"),
        ("nan_observation", "gave b an observation with NaN"),
        ("nan_reward", "reward of NaN"),
        ("huge_reward", "non-finite .*value_loss.* for a in update 2"),
        ("all_masked --adapter-rules 1", "masked every action"),
        ("exit", r"died \(exit code 7\)"),
        ("kill", r"died \(signal Killed"),
    ],
)
def test_a_faulty_env_stops_the_run_with_the_cause(fault, cause, tmp_path, capsys):
    assert (
        train(tmp_path, f"--env-id toy_envs --env-kwargs length=7 fault={fault} --threads 2 --update-epochs 1", updates=3) == 1
    )
    config = json.loads((tmp_path / "config.json").read_text())
    assert re.search(cause, read_error_line(capsys)) and re.search(cause, config["error"]) and config["status"] == "failed"
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_the_example_in_the_docs_is_checked_and_learned(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/games.md").read_text("utf-8")
    (source,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "my_env.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    check_arguments, flags = re.findall(r"^python (?:scripts/check_game|ppo_decentralised_ram).py (.*)", page, re.MULTILINE)
    assert check_env.main([*check_arguments.split(), "--seconds", "0.2"]) == 0
    assert "resuming  is exact" in capsys.readouterr().out
    assert train(tmp_path / "run", f"{flags} --learning-rate 1e-2 --total-timesteps 1920") == 0
    returns = pd.read_csv(tmp_path / "run/episodes.csv").return_left
    assert returns[-50:].mean() > returns[:50].mean() + 2
