"""Evaluation, against hand-set policies, the real PettingZoo environments and known random play."""

import fcntl
import io
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluation_support import (
    edit_actors,
    evaluate,
    get_means,
    make_env_seeds,
    read_video_frames,
    run_fixture,  # noqa: F401
    set_logits,
)
from forked_process import run_forked
from scipy import stats
from training_support import ROOT, pixel, ram, read_error_line, train

from decentralised_ppo.analysis.crossplay import read_crossplay
from decentralised_ppo.errors import Stop
from decentralised_ppo.evaluation.cli import main
from decentralised_ppo.evaluation.lineups import sample_cross_play_lineups
from decentralised_ppo.evaluation.output import write_new_file
from decentralised_ppo.evaluation.results import estimate_mean
from decentralised_ppo.games.atari import Atari
from decentralised_ppo.games.particles import ParticleEnv
from decentralised_ppo.games.registry import open_env
from decentralised_ppo.storage.run_config import read_config

SHORT = "--num-envs 1 --num-steps 16 --update-epochs 1 --total-timesteps 16"
TOY = "--env-id toy_envs --clip-rewards True"
INVADERS = f"--env-id space_invaders --env-kwargs max_cycles=400 {SHORT}"


@pytest.mark.slow
def test_cross_play_keeps_each_agents_index_whatever_its_network_size(run):
    set_logits(run(TOY), [0, 0, 99], [0, 99, 0])
    set_logits(run(f"{TOY} --actor-size 8 --frame-stack 2 --regulariser base"), [99, 0, 0], [0, 0, 99])
    result = evaluate("runs --cross-play --episodes 60")
    matches = {tuple(match["seats"]): match for match in result["matches"]}
    assert set(matches) == set(itertools.product(range(3), repeat=2))
    for seats, scores in {(0, 0): [10, 5], (0, 1): [10, 10], (1, 0): [0, 5], (1, 1): [0, 10]}.items():
        assert get_means(matches[seats]["scores"]) == scores
        assert get_means(matches[seats]["returns"]) == [min(score, 5) for score in scores]
        assert matches[seats]["team_score"]["mean"] == sum(scores)
    assert get_means(matches[0, 2]["scores"]) == [10, pytest.approx(5, abs=0.8)]
    assert result["players"][2] == {"label": "Random", "run": None, "script": None, "settings": None}
    crossplay = read_crossplay(next(Path("evaluations").glob("evaluation*.json")))
    assert crossplay.methods == ["Base (actor_size=8, frame_stack=2)", crossplay.methods[1], "Random"]
    assert len(evaluate("runs --episodes 1")["matches"]) == 2


@pytest.mark.slow
def test_sampled_actions_follow_the_policy_and_greedy_ones_its_mode(run):
    set_logits(run(TOY), *[np.log([0.5, 0.1, 0.4])] * 2)
    (sampled,), (greedy,) = (evaluate(f"runs --episodes 400 --actions {kind}")["matches"] for kind in ("sampled", "greedy"))
    assert get_means(sampled["scores"]) == pytest.approx([4.5, 4.5], abs=0.35)
    # Ten independent actions, each of variance 0.89.
    assert sampled["team_score"]["high"] - sampled["team_score"]["mean"] == pytest.approx(1.966 * (8.9 / 400) ** 0.5, rel=0.12)
    assert get_means(greedy["scores"]) == [0, 0]


@pytest.mark.slow
def test_greedy_play_equals_a_plain_gru_in_the_real_simple_spread(run):
    from mpe2 import simple_spread_v4

    run_directory, generator = run(), torch.Generator().manual_seed(0)
    edit_actors(run_directory, lambda _, actor: actor["head.weight"].normal_(generator=generator))
    actors, cells = [agent["actor"] for agent in torch.load(run_directory / "checkpoint.pt")["agents"]], []
    for actor in actors:
        cells.append(torch.nn.GRUCell(48, 24))
        layers = {"ih": "input", "hh": "recurrent"}
        cells[-1].load_state_dict({f"{p}_{k}": actor[f"{name}.{p}"] for k, name in layers.items() for p in ("weight", "bias")})
    env, team_scores = simple_spread_v4.parallel_env(N=2), []
    for seed in (make_env_seeds(2)[0], None, None, make_env_seeds(2)[1], None):
        observations, stacks, hidden_states = env.reset(seed=seed)[0], torch.zeros(2, 48), torch.zeros(2, 24)
        team_scores.append(0)
        while env.agents:
            stacks = torch.cat([stacks[:, 12:], torch.tensor(np.array(list(observations.values())))], 1)
            hidden_states = torch.stack(
                [cell(stack, hidden_state) for cell, stack, hidden_state in zip(cells, stacks, hidden_states)]
            )
            actions = [
                int((a["head.weight"] @ hidden_state.tanh() + a["head.bias"]).argmax())
                for a, hidden_state in zip(actors, hidden_states)
            ]
            observations, rewards, *_ = env.step(dict(zip(env.agents, actions)))
            team_scores[-1] += sum(rewards.values())
    (match,) = evaluate("runs --actions greedy --episodes 5 --num-envs 2")["matches"]
    expected = [np.mean(team_scores), *stats.ttest_1samp(team_scores, 0).confidence_interval()]
    assert list(match["team_score"].values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_random_play_has_its_known_returns_and_a_seed_reproduces_them(run):
    run()
    matches = evaluate("runs --cross-play --max-matches 0 --episodes 2000 --num-envs 500")["matches"]
    assert matches[1]["seats"] == [1, 1]
    assert get_means(matches[1]["scores"]) == pytest.approx([-21.0] * 2, abs=0.5)  # from 4,000 episodes of mpe2
    assert get_means(matches[1]["returns"]) == pytest.approx([-19.1] * 2, abs=0.4)
    first, repeat, other = (
        evaluate(f"runs --cross-play --episodes 8 --num-envs 4 --seed {seed}")["matches"] for seed in (1, 1, 2)
    )
    assert first == repeat != other


@pytest.mark.slow
def test_env_seeds_differ_from_those_of_training(run, monkeypatch):
    used, reset = [], ParticleEnv.reset
    monkeypatch.setattr(ParticleEnv, "reset", lambda self, seeds: (used.append(set(seeds)), reset(self, seeds))[1])
    train(Path("fresh"), "--seed 1", 1)
    evaluate("fresh --seed 1")
    assert len(used) == 2 and not used[0] & used[1]


@pytest.mark.slow
def test_short_episodes_are_not_oversampled(run):
    run(f"--env-id evaluation_envs:SeededLengthEnv {SHORT}")
    lengths = [1 + 8 * (seed % 2) for seed in make_env_seeds(8)]
    assert set(lengths) == {1, 9}
    (match,) = evaluate("runs --episodes 24 --num-envs 8")["matches"]
    assert (match["episodes"], match["length"]["mean"]) == (24, np.mean(lengths))


@pytest.mark.slow
def test_random_play_obeys_masks_and_agents_may_leave(run):
    run(f"--env-id toy_envs:Ragged {SHORT}")  # it raises on a forbidden action
    matches = evaluate("runs --cross-play --episodes 10 --random-steps 3")["matches"]
    assert len(matches) == 8
    assert all(10 <= match["scores"]["b"]["mean"] <= 12 and match["length"]["mean"] == 7 for match in matches)


@pytest.mark.slow
def test_atari_equals_pettingzoo_and_a_repeated_episode_counts_once(run, capsys):
    import ale_py

    set_logits(run(INVADERS), *[[0, 9, 0, 0, 0, 0]] * 2)
    env = open_env("space_invaders", {"max_cycles": 400, "auto_rom_install_path": str(Path(ale_py.__file__).parent)})
    env.reset()
    scores = sum(np.array(list(env.step(dict.fromkeys(env.agents, 1))[1].values())) for _ in range(400))
    assert scores[0] != scores[1]
    command = "runs --actions greedy --episodes 4 --num-envs 2"
    for ignored in (0, 20):  # the emulator ignores input until later, so these random actions have no effect
        (match,) = evaluate(f"{command} --random-steps {ignored}")["matches"]
        assert (match["episodes"], match["distinct"], get_means(match["scores"])) == (4, 1, scores.tolist())
        assert match["team_score"]["low"] is None
        assert "repeats" in capsys.readouterr().out
    assert evaluate(command)["matches"][0]["distinct"] == 4


@pytest.mark.slow
def test_atari_matches_share_emulators_and_do_not_disturb_each_other(run, monkeypatch):
    run(INVADERS), run(INVADERS)
    resets, reset = [], Atari.reset
    monkeypatch.setattr(Atari, "reset", lambda self, seeds: (resets.append(seeds), reset(self, seeds))[1])
    first, second = evaluate("runs --episodes 3 --num-envs 2")["matches"]
    assert first["team_score"]["mean"] and first | {"seats": 0} == second | {"seats": 0}
    assert len(resets) == 1


def test_repeats_keep_their_weight_but_do_not_narrow_an_interval():
    few, many = estimate_mean(np.repeat([0.0, 4.0], [30, 10]), 2), estimate_mean(np.repeat([0.0, 4.0], [3000, 1000]), 2)
    assert few["mean"] == many["mean"] == 1
    assert many["high"] == pytest.approx(1 + 12.706 * (3 / 2) ** 0.5, rel=1e-3) == pytest.approx(few["high"], rel=0.02)


@pytest.mark.slow
def test_lineups_of_many_agents_have_one_guest_and_a_limit(run, capsys):
    one_guest = [seats for seats in itertools.product(range(3), repeat=4) if max(map(seats.count, seats)) == 3]
    assert sample_cross_play_lineups(3, 4, 1000, 0) == (one_guest, 24)
    assert len(set(sample_cross_play_lineups(500, 100, 50, 0)[0])) == 50
    run(), run()
    assert len(evaluate("runs --cross-play --max-matches 2 --episodes 1")["matches"]) == 3 + 2
    assert "2 of 6" in capsys.readouterr().err


@pytest.mark.slow
def test_unfinished_runs_are_marked_and_not_modified(run, capsys):
    run_directories = [run(), run(), run()]
    for run_directory, change in zip(run_directories, [{"status": "running"}, {"status": "failed", "error": "it broke"}]):
        (run_directory / "config.json").write_text(json.dumps(read_config(run_directory) | change))
    (run_directories[2] / "checkpoint.pt").unlink()

    def read_files():
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path("runs").glob("*/*")}

    before = read_files()
    with (run_directories[0] / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        players = evaluate("runs runs/0 --episodes 2")["players"]
    assert [(player["status"], player["timesteps"]) for player in players] == [("running", 128), ("failed", 128)]
    output = capsys.readouterr()
    assert "still running" in output.out and "failed (it broke)" in output.out and "not over training seeds" in output.out
    assert "runs/2 has no checkpoint.pt" in output.err
    assert read_files() == before


@pytest.mark.slow
def test_different_envs_are_evaluated_separately_and_rejected_in_cross_play(run, capsys):
    run(TOY), run(f"{TOY} --env-kwargs length=3")
    assert main(["runs", "--cross-play"]) == 1
    assert "env_kwargs is {} and {'length': 3}" in read_error_line(capsys)
    assert main(["runs", "--episodes", "2", "--out", "evaluation.json"]) == 0
    results = [json.loads(Path(f"evaluation-game{number}.json").read_text()) for number in (1, 2)]
    assert [result["matches"][0]["length"]["mean"] for result in results] == [5, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "at least one RUN"),
        ("nowhere", "nowhere is not a directory"),
        ("empty", "no runs in empty"),
        ("runs/1", "runs/1/checkpoint.pt is damaged"),
        ("runs/2", "runs/2 has no checkpoint.pt"),
        ("runs/3", "do not fit simple_spread"),
        ("runs/0 --episodes 0", "--episodes"),
        ("runs/0 --actions best", "--actions"),
        ("runs/0 --max-steps 24", "--max-steps 24"),
        ("runs/0 --cross-play --no-random", "two runs"),
        ("runs/0 --out runs/0/config.json", "already exists"),
        ("runs/0 --out old.gif/new.json", "not a writable directory"),
        ("runs/0 --video old.gif", "already exists"),
        ("runs/0 --video play.avi", ".gif or .mp4"),
        ("runs/4 --video play.gif", "RGB image"),
        ("runs/5 --video play.gif", "xvfb-run"),
        ("runs/6 --video play.gif", "a matrix game, which has no images"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(run, capsys, flags, message):
    run()
    (run() / "checkpoint.pt").write_bytes(b"cut short")
    (run() / "checkpoint.pt").unlink()
    edit_actors(run(), lambda _, actor: actor.update({"head.bias": torch.zeros(6)}))
    run(f"--env-id evaluation_envs:NoRenderEnv {SHORT}"), run(f"--env-id evaluation_envs:DisplayOnlyEnv {SHORT}")
    run(f"--env-id climbing {SHORT}")
    Path("empty").mkdir(), Path("old.gif").touch()
    before = set(Path().rglob("*"))
    assert main(flags.split()) == 1
    assert message in read_error_line(capsys)
    assert set(Path().rglob("*")) == before


def test_a_file_created_during_the_evaluation_is_not_replaced(tmp_path):
    (path := tmp_path / "evaluation.json").write_text("existing")
    with pytest.raises(Stop, match="not replaced"):
        write_new_file(path, io.BytesIO(b"new"))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "existing"


@pytest.mark.slow
def test_any_env_is_recorded_frame_by_frame_under_any_name(run):
    run(f"--env-id evaluation_envs:SeededLengthEnv {SHORT}")
    seed = next(seed for seed in itertools.count() if make_env_seeds(1, seed)[0] % 2)
    for name in ("videos/a:%d.gif", "videos/b.mp4"):
        evaluate(f"runs --episodes 1 --seed {seed} --video {name}")
    assert read_video_frames(Path("videos/a:%d.gif").rename("a.gif"))[:, 0, 0].tolist() == [[20 * t, 0, 0] for t in range(10)]
    assert read_video_frames("videos/b.mp4")[:, 0, 0, 0] == pytest.approx(20 * np.arange(10), abs=4)


@pytest.mark.slow
def test_simple_spread_is_rendered_at_the_positions_of_mpe2(run):
    from mpe2 import simple_spread_v4

    run()
    evaluate("runs --cross-play --episodes 1 --video s.gif")
    assert sorted(map(str, Path().glob("*.gif"))) == ["s-0-0.gif", "s-0-1.gif", "s-1-0.gif", "s-1-1.gif"]
    frames, observations = (
        read_video_frames("s-0-0.gif"),
        simple_spread_v4.parallel_env(N=2).reset(seed=make_env_seeds(1)[0])[0],
    )
    row, column = np.argwhere(abs(frames[0] - (230, 159, 0)).max(-1) < 20).mean(0)
    assert len(frames) == 25 and observations["agent_1"][2:4] == pytest.approx([column / 160 - 1.5, 1.5 - row / 160], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "script"), [(INVADERS, ram), pytest.param("--env-id cooperative_pong", pixel, marks=pytest.mark.exhaustive)]
)
def test_recording_shows_the_episode_and_does_not_change_it(run, capsys, flags, script):
    run(flags, script)
    (match,) = evaluate("runs --episodes 1 --video play.gif")["matches"]
    frames = read_video_frames("play.gif")
    assert len(frames) == match["length"]["mean"] and (frames[1] != frames[-1]).any()
    assert capsys.readouterr().out.endswith("scores {:.2f}, {:.2f}\n".format(*get_means(match["scores"])))


@pytest.mark.slow
def test_the_script_runs_from_any_directory(run):
    run()
    process = run_forked([sys.executable, ROOT / "scripts/evaluate.py", "runs/0", "--episodes", "2"])
    assert process.returncode == 0, process.stderr
    assert len(list(Path("evaluations").glob("evaluation-simple_spread-*.json"))) == 1
