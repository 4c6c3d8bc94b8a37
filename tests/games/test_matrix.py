"""The matrix games, against their published payoffs and worked episodes."""

import itertools

import pytest
import torch
from baseline_support import evaluate_matches
from training_support import BATCH, train

from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec
from decentralised_ppo.games.matrix import MatrixGame

LEVER_PAYOFFS = [(0.9 if first == 9 else 1) * (first == second) for first in range(10) for second in range(10)]


def open_matrix_game(env_id, num_envs=1, **env_kwargs):
    """Return the environments, their first step, and the list that receives their episodes' metrics."""
    envs, infos = MatrixGame(GameSpec(env_id, env_kwargs, num_envs=num_envs)), []
    envs.info_listener = lambda env_index, info: infos.append((env_index, info["optimal"]))
    return envs, envs.reset(list(range(num_envs))), infos


@pytest.mark.parametrize(
    "env_id, env_kwargs, first_payoffs, second_payoffs, optimal_indices",
    [
        ("climbing", {}, [11, -30, 0, -30, 7, 6, 0, 0, 5], None, [0]),
        ("penalty", {}, [10, 0, -100, 0, 2, 0, -100, 0, 10], None, [0, 8]),
        ("penalty", {"penalty": -2.5}, [10, 0, -2.5, 0, 2, 0, -2.5, 0, 10], None, [0, 8]),
        ("stag_hunt", {}, [2, -1, 1, 1], [2, 1, -1, 1], [0]),
        ("stag_hunt", {"penalty": 0}, [2, 0, 1, 1], [2, 1, 0, 1], [0]),
        ("prisoners_dilemma", {"rounds": 1}, [3, 0, 5, 1], [3, 5, 0, 1], [0]),
        ("lever", {}, LEVER_PAYOFFS, None, list(range(0, 99, 11))),
    ],
)
def test_every_joint_action_has_its_payoff(env_id, env_kwargs, first_payoffs, second_payoffs, optimal_indices):
    envs, first_step, infos = open_matrix_game(env_id, len(first_payoffs), **env_kwargs)
    step = envs.step(torch.tensor(list(itertools.product(*map(range, envs.num_actions)))))
    assert step.score.T.tolist() == [pytest.approx(first_payoffs), pytest.approx(second_payoffs or first_payoffs)]
    assert infos == [(index, index in optimal_indices) for index in range(len(first_payoffs))]
    assert step.done.all() and step.present.all() and not step.keep.any() and step.cut is None
    torch.testing.assert_close(step.frames, first_step.frames)


def play_tit_for_tat(frame):
    return int(frame[3])  # the other agent defected


def play_win_stay_lose_shift(frame):
    return int(frame[1] != frame[3])


def play_defect(frame):
    return 1


@pytest.mark.parametrize(
    "strategies, expected_returns, expected_optimal",
    [
        ((play_tit_for_tat, play_defect), [0 + 9, 5 + 9], 0),
        ((play_defect, play_tit_for_tat), [5 + 9, 0 + 9], 0),
        ((play_tit_for_tat, play_win_stay_lose_shift), [30, 30], 1),
        ((play_defect, play_win_stay_lose_shift), [5 * 5 + 5, 5], 0),
    ],
)
def test_strategies_of_the_prisoners_dilemma_earn_their_worked_returns(strategies, expected_returns, expected_optimal):
    envs, step, infos = open_matrix_game("prisoners_dilemma")
    for _ in range(2):  # the second episode must not remember the first
        steps = []
        for _ in range(10):
            steps.append(step := envs.step(torch.tensor([[play(frames[0]) for play, frames in zip(strategies, step.frames)]])))
        assert sum(each.score[0] for each in steps).tolist() == expected_returns
        assert [bool(each.done) for each in steps] == [False] * 9 + [True]
    assert infos == [(0, expected_optimal)] * 2


def test_an_agent_observes_its_own_action_first():
    envs, step, _ = open_matrix_game("climbing", rounds=2)
    assert [frames.tolist() for frames in step.frames] == [[[0, 0, 0, 0, 0, 0, 1]]] * 2
    step = envs.step(torch.tensor([[0, 2]]))
    assert [frames.tolist() for frames in step.frames] == [[[1, 0, 0, 0, 0, 1, 0]], [[0, 0, 1, 1, 0, 0, 0]]]
    assert envs.make_preprocessor().preprocess(step.frames[0][0].tolist()).tolist() == step.frames[0][0].tolist()


def test_a_restored_state_continues_the_episode_and_its_metric():
    envs, _, _ = open_matrix_game("stag_hunt", 2, rounds=4)
    envs.step(actions := torch.tensor([[0, 0], [0, 1]]))
    state = envs.state()
    envs.step(actions)  # which must not change the saved state
    restored, _, infos = open_matrix_game("stag_hunt", 2, rounds=4)
    assert restored.restore(state)
    assert [bool(restored.step(actions.flip(0)).done.all()) for _ in range(3)] == [False, False, True]
    assert infos == [(0, 0.25), (1, 0.75)]


@pytest.mark.parametrize(
    "env_id, options, message",
    [
        ("climbing", {"env_kwargs": {"penalty": -1}}, "has no --env-kwargs 'penalty'; it takes rounds"),
        ("lever", {"pixels": True}, "gives vectors"),
        ("lever", {"frame_skip": 2}, "takes no --frame-skip"),
        *[("lever", {"env_kwargs": {"rounds": value}}, "rounds must be an integer") for value in (0, 1.5, True, "2", 10**7)],
        *[("penalty", {"env_kwargs": {"penalty": value}}, "penalty is a payoff") for value in (100, None, "k", -1e39)],
    ],
)
def test_bad_input_is_refused(env_id, options, message):
    with pytest.raises(Stop, match=message):
        MatrixGame(GameSpec(env_id, **options))


@pytest.mark.slow
def test_ppo_resumes_exactly_within_an_episode_and_cross_plays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--env-id stag_hunt --env-kwargs rounds=3"
    assert train("runs/a", f"{flags} --stop-at {BATCH}", updates=2) == 0 and train("runs/a", flags, updates=2) == 0
    assert train("whole", flags, updates=2) == 0 and train("runs/b", f"{flags} --seed 2", updates=1) == 0
    episodes = (tmp_path / "runs/a/episodes.csv").read_text()
    assert episodes == (tmp_path / "whole/episodes.csv").read_text() and "info_optimal" in episodes
    match = evaluate_matches("runs/a runs/b --cross-play --episodes 50")[0, 1]
    assert match["length"]["mean"] == 3 and match["info"]["optimal"]["mean"] == pytest.approx(1 / 4, abs=0.15)
