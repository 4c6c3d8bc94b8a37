"""A best response on Kuhn poker, against the exact one that OpenSpiel computes."""

import numpy as np
import pandas as pd
import pytest
from evaluation_support import evaluate, run_fixture, set_logits  # noqa: F401
from training_support import ram

from decentralised_ppo import load_policy

pytest.importorskip("pyspiel")

KUHN = "--env-id open_spiel_env --recipe tuned --no-recurrent"
TRAINING = "--no-cuda --precision float32 --total-timesteps 24576 --num-envs 32 --num-steps 32 --bptt-steps 1"
TRAINING += " --learning-rate 0.01 --gamma 1 --num-minibatches 2 --no-cpu-graphs"
TARGET_PROBABILITIES = [[0.3, 0.7], [0.85, 0.15]]  # each player's, of passing and of betting, whatever its card


@pytest.mark.slow
def test_a_best_response_wins_the_exact_exploitability(run):
    import pyspiel
    from open_spiel.python.algorithms import expected_game_score, exploitability
    from open_spiel.python.policy import TabularPolicy

    set_logits(run(KUHN), *np.log(TARGET_PROBABILITIES))
    assert ram.main(f"{KUHN} {TRAINING} --partners runs/0 --run-dir response".split()) == 0

    game, policy = pyspiel.load_game("kuhn_poker"), load_policy("response", greedy=True)
    target, response = TabularPolicy(game), TabularPolicy(game)
    for index, state in enumerate(target.states):
        agent = f"player_{state.current_player()}"
        action = policy.act({agent: np.array(state.information_state_tensor())})[agent]
        target.action_probability_array[index] = TARGET_PROBABILITIES[state.current_player()]
        response.action_probability_array[index] = np.eye(2)[action]
    exact = exploitability.exploitability(game, target)
    lineups = [response, target], [target, response]
    values = [expected_game_score.policy_value(game.new_initial_state(), lineup)[n] for n, lineup in enumerate(lineups)]
    assert exact > 0.4 and np.mean(values) == pytest.approx(exact, abs=0.01)

    matches = {tuple(match["seats"]): match["scores"] for match in evaluate("response --episodes 600")["matches"]}
    measured = (matches[0, 1]["player_0"]["mean"] + matches[1, 0]["player_1"]["mean"]) / 2
    logged = pd.read_csv("response/episodes.csv")["info_learner_score"].tail(1500).mean()
    assert [measured, logged] == pytest.approx([exact, exact], abs=0.12)  # three standard errors
