"""Evaluation of environments whose agents take turns, against a search of the whole of noughts and crosses."""

from functools import cache

import numpy as np
import pytest
from evaluation_support import evaluate, get_means, read_video_frames, run_fixture, set_logits  # noqa: F401

from decentralised_ppo.evaluation.results import is_competitive

LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]
SQUARES = frozenset(range(9))


@cache
def compute_outcome_probabilities(mover, other, mover_is_random, other_is_random):
    """Return P(`mover` wins) and P(`mover` loses). A non-random player takes the first free square."""
    free = sorted(SQUARES - mover - other)
    if any(line <= other for line in LINES):
        return np.array([0.0, 1.0])
    if not free:
        return np.zeros(2)
    moves = free if mover_is_random else free[:1]
    return np.mean(
        [compute_outcome_probabilities(other, mover | {move}, other_is_random, mover_is_random)[::-1] for move in moves], 0
    )


@pytest.fixture
def first_free_square(run):
    set_logits(run("--env-id tictactoe --threads 1"), *[-50.0 * np.arange(9)] * 2)


@pytest.mark.slow
def test_wins_are_those_of_the_whole_game_tree(first_free_square, capsys):
    matches = evaluate("runs --cross-play --episodes 300 --num-envs 30 --threads 1")["matches"]
    assert len(matches) == 4 and "Episodes won" in capsys.readouterr().out
    for match in matches:
        first, second = match["wins"].values()
        assert [first / 300, second / 300] == pytest.approx(
            compute_outcome_probabilities(frozenset(), frozenset(), *match["seats"]), abs=0.08
        )
        # The loser is rewarded during the winner's move.
        assert get_means(match["scores"]) == pytest.approx([(first - second) / 300, (second - first) / 300])
    assert (matches[0]["distinct"], matches[0]["length"]["mean"]) == (1, 7)


@pytest.mark.slow
@pytest.mark.parametrize(("random_steps", "distinct"), [(0, 1), (1, 9)])
def test_each_random_first_move_makes_a_distinct_episode(first_free_square, random_steps, distinct):
    (match,) = evaluate(f"runs --actions greedy --episodes 80 --random-steps {random_steps} --threads 1")["matches"]
    assert match["distinct"] == distinct


def test_a_tied_match_is_competitive_and_a_shared_score_is_not():
    def make_match(first, second, wins):
        return {"scores": {"a": {"mean": first}, "b": {"mean": second}}, "wins": {"a": wins, "b": wins}}

    assert (
        is_competitive(make_match(0, 0, 5))
        and not is_competitive(make_match(0, 0, 0))
        and not is_competitive(make_match(3, 4, 5))
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_video_shows_every_move(first_free_square):
    evaluate("runs --episodes 1 --threads 1 --video play.gif")
    frames = read_video_frames("play.gif")
    assert len(frames) == 1 + 7 and all((one != other).any() for one, other in zip(frames, frames[1:]))
