"""The baselines from the command line: learning, input checks, evaluation and reports."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import training_support
from baseline_support import (
    ALGORITHMS,
    FAST_LEARNING_FLAGS,
    evaluate_matches,
    import_family,
    open_team,
    read_networks,
    train_baseline,
)
from case_selection import mark_exhaustive_except
from synthetic_runs import BASE, RECO, load_env, write_evaluation, write_run, write_seeds
from training_support import read_error_line

from decentralised_ppo.analysis.crossplay import read_crossplay
from decentralised_ppo.baselines import FAMILY_BY_ALGORITHM
from decentralised_ppo.report.crossplay_tables import make_win_rate_table
from decentralised_ppo.report.curves import make_curve_chart
from decentralised_ppo.report.style import make_palette
from decentralised_ppo.report.tables import make_agent_table
from decentralised_ppo.storage.run_config import read_config

CUES = "--env-id baseline_support:Cues"


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm, env_kwargs, timesteps",
    mark_exhaustive_except(
        [(name, "", 6000) for name in ALGORITHMS if name != "commnet"]
        + [("commnet", "swap=true", 9000), ("rmappo", "wait=1", 9000), ("qmix", "wait=1", 9000)],
        ("commnet", "swap=true", 9000),
        ("rmappo", "wait=1", 9000),
    ),
)
def test_each_reaches_the_best_return_of_a_small_env(algorithm, env_kwargs, timesteps, full_random_play):
    flags = f"{CUES} --env-kwargs {env_kwargs} {FAST_LEARNING_FLAGS[FAMILY_BY_ALGORITHM[algorithm]]}"
    assert train_baseline(algorithm, "run", f"{flags} --total-timesteps {timesteps}") == 0
    assert evaluate_matches("run --actions greedy")[0, 0]["team_return"]["mean"] == 2
    returns = np.loadtxt("run/episodes.csv", delimiter=",", skiprows=1)[:, 2:4].sum(1)
    assert returns[:48].mean() < 1 and returns[-200:].mean() > 1.5


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, expected", [("dqn", 1), ("maddpg", 1), ("mappo", 1), ("qmix", 3), ("coma", 3)])
def test_in_the_prisoners_dilemma_only_a_team_reward_leads_to_cooperation(algorithm, expected):
    flags = "--env-id prisoners_dilemma --env-kwargs rounds=1 --num-envs 16 --learning-rate 3e-3 --total-timesteps 1600"
    assert train_baseline(algorithm, "run", flags) == 0
    assert evaluate_matches("run --actions greedy --episodes 2")[0, 0]["team_return"]["mean"] == 2 * expected


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", mark_exhaustive_except(ALGORITHMS, "rmappo", "dron", "qmix"))
def test_unlike_agents_keep_to_their_masks_and_share_nothing(algorithm):
    flags = "--env-id toy_envs:Ragged --frame-stack 2 --precision bfloat16"  # the environment checks the actions
    assert train_baseline(algorithm, "run", flags) == 0
    assert read_config(Path("run"))["settings"]["share_parameters"] is False
    assert any(".networks.2." in name for name in read_networks(Path("run")))
    assert 10 <= evaluate_matches("run --episodes 4")[0, 0, 0]["scores"]["b"]["mean"] <= 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, shared, indicator",
    [("", True, False), ("--agent-indicator True", True, True), ("--share-parameters False", False, False)]
    + [("--env-id lee_simple_tag", False, False), ("--env-id lee_pong --standardise-obs False", True, True)],
)
def test_sharing_and_indicators_follow_the_paper(flags, shared, indicator):
    with open_team("ppo", f"--num-envs 1 {flags}") as team:
        obs = team.rollout()[0].obs[0, 0]
    assert len(team.policy.networks) == (1 if shared else len(obs))
    assert obs[:, team.sight.seen :].tolist() == (np.eye(2).tolist() if indicator else [[]] * len(obs))


def test_the_defaults_are_appendix_c():
    def assert_defaults(algorithm, env_name="simple_reference", **expected):
        args = import_family(algorithm).parse_args(["--algorithm", algorithm, "--env-id", "lee_" + env_name])
        assert {name: getattr(args, name) for name in expected} == expected

    ppo = {"hidden_size": 64, "num_envs": 4, "update_epochs": 10, "gamma": 0.99, "gae_lambda": 0.95, "learning_rate": 0.0007}
    ppo |= {"vf_coef": 0.5, "clip_coef": 0.2, "ent_coef": 0.01, "num_minibatches": 1}
    assert_defaults("ppo", num_steps=25, **ppo)
    assert_defaults("ppo", "pong", num_steps=200)
    assert_defaults("rmappo", batch_size=1600 // 2, **ppo)
    assert_defaults(
        "dron", hidden_sizes=(512, 256), learning_rate=0.001, buffer_size=10**6, minibatch_size=256, epsilon_decay=0.9999
    )
    assert_defaults(
        "maddpg", hidden_size=64, learning_rate=0.01, gamma=0.95, buffer_size=10**6, minibatch_size=1024, max_grad_norm=0.5
    )
    assert_defaults("coma", batch_size=256, critic_size=128, learning_rate=0.0004, critic_learning_rate=0.003, max_grad_norm=10)
    assert_defaults("qmix", minibatch_size=256, hypernetwork_size=64, learning_rate=0.0005, end_epsilon=0.05, buffer_size=10**6)


@pytest.mark.parametrize(
    "algorithm, flags, message",
    [
        pytest.param(
            "qmix", "--env-id lee_pong", "cooperative game, but in lee_pong first_0 gains", marks=pytest.mark.exhaustive
        ),
        ("commnet", "--env-id simple_tag", "gains as agent_0 loses"),
        ("dqn", "--algorithm qmix", "run it with qmix.py"),
        ("mappo", "--algorithm mapo", "choose from mappo, rmappo, ppo"),
        ("rmappo", "--bptt-steps 3", "must divide"),
        ("mappo", "--num-minibatches 41", "--num-minibatches"),
        ("coma", "--num-minibatches 41", "--num-minibatches"),
        ("mappo", "--env-id simple_tag --share-parameters True", "like observations"),
        ("mappo", "--env-id cooperative_pong", "gives images"),
        ("mappo", "--env-id lee_space_invaders --env-kwargs reward=all", "team or individual"),
        ("maddpg", "--gamma 2", "--gamma"),
        ("maddpg", "--buffer-size 39", "--buffer-size"),
        ("maddpg", "--learning-starts 5000", "before it learns"),
        ("dqn", "--buffer-size 1e9 --total-timesteps 1e9", "GiB, and the limit is 8; lower --buffer-size"),
        ("dron", "--env-id simple", "only one"),
        ("commnet", "--env-id simple", "only one"),
    ],
)
def test_bad_input_is_one_line_and_makes_no_directory(algorithm, flags, message, capsys, tmp_path, full_random_play):
    assert train_baseline(algorithm, "run", flags) == 1
    assert message in read_error_line(capsys) and not list(tmp_path.iterdir())


def test_agents_that_take_turns_to_earn_count_as_cooperative():
    with open_team("qmix", "--env-id baseline_support:Relay") as team:
        assert team.random_play.rewards.flatten(0, 1).T.corrcoef()[0, 1] == pytest.approx(-1)


def test_a_run_that_diverges_is_marked_failed(capsys):
    assert train_baseline("dqn", "run", "--learning-rate 1e30") == 1
    assert "non-finite weights" in read_error_line(capsys) and read_config(Path("run"))["status"] == "failed"


@pytest.mark.slow
def test_evaluation_plays_as_training_does():
    flags = "--env-id toy_envs --adapter-rules 1 --standardise-obs True --frame-stack 2 --epsilon-decay 0 --end-epsilon 0"
    with open_team("dron", flags) as team:
        team.timestep = 1
        first, steps = team.step, team.rollout()[0]
    with open_team("dron", flags) as again:
        players = again.load_players(team.args, team.snapshot()["networks"], step := first, [3, 3])
        for actions in steps.actions:
            players.actions = players.observe(step)[0].argmax(-1)
            assert torch.equal(players.actions, actions)
            step = again.games.step(actions).to("cpu")
    assert len(steps.actions.unique()) == 3 and team.sight.mean.any()


@pytest.mark.slow
def test_cross_play_pairs_a_baseline_with_ppo_agents_and_counts_wins(capsys):
    env_flags = "--env-id baseline_support:Duel"
    assert train_baseline("dqn", "runs/a", env_flags) == 0 and training_support.train("runs/b", env_flags) == 0
    baseline, ppo = (torch.load(f"runs/{name}/checkpoint.pt") for name in "ab")
    baseline["networks"]["policy.networks.0.body.head.bias"][3] = 99  # always the highest of three, and PPO the middle
    for agent in ppo["agents"]:
        agent["actor"]["head.bias"][1] = 99
    for saved in (baseline, *ppo["agents"]):
        del saved["probe"]  # which the changed weights would fail
    torch.save(baseline, "runs/a/checkpoint.pt"), torch.save(ppo, "runs/b/checkpoint.pt")
    played = evaluate_matches("runs --cross-play --episodes 10")
    assert [list(played[seats]["wins"].values()) for seats in ((0, 1), (1, 0), (0, 0))] == [[10, 0], [0, 10], [0, 0]]
    assert played[0, 1]["scores"]["a"]["mean"] == 5 and "Episodes won" in capsys.readouterr().out
    rows = {
        row["Method"]: row for row in make_win_rate_table(read_crossplay(Path("evaluation.json")), against_random=False).rows
    }
    assert list(rows["DQN"].values())[1:] == ["100%", "100%", "100%", "0%", "20"] and len(rows) == 2


def test_win_rates_keep_the_seats_and_random_play_apart():
    wins = {(0, 1): (8, 0), (1, 0): (5, 2), (0, 0): (8, 0), (0, 2): (4, 4), (2, 0): (0, 6), (1, 2): (2, 0)}
    path = write_evaluation(Path("e.json"), [(BASE, 1), (RECO, 1), None], dict.fromkeys(wins, (1, -2)), "lee_pong")
    content = json.loads(path.read_text())
    for match, counts in zip(content["matches"], wins.values()):
        match["wins"] = dict(zip("ab", counts))
    path.write_text(json.dumps(content))
    crossplay = read_crossplay(path, ["pong"])
    assert crossplay.competitive
    assert [row[1:] for row in make_win_rate_table(crossplay, False).cells] == [
        ["100%", "25%", "62%", "31%", "16"],
        ["62%", "0%", "31%", "62%", "16"],
    ]
    assert [row[1:] for row in make_win_rate_table(crossplay, True).cells] == [
        ["50%", "75%", "62%", "25%", "16"],
        ["25%", "–", "–", "–", "8"],
    ]


@pytest.mark.slow
def test_a_baseline_is_tested_against_the_base_with_its_budget_and_drawn_beside_ppo(tmp_path):
    ppo_settings = {"total_timesteps": 200, "num_envs": 16}
    write_seeds(tmp_path, [10, 11], **ppo_settings), write_seeds(tmp_path, [12, 13], [RECO], **ppo_settings)
    for name, family in FAMILY_BY_ALGORITHM.items():
        timesteps = 400 if name == "dron" else 200
        write_seeds(tmp_path, [20, 21], (), algorithm=name, total_timesteps=timesteps, num_envs=4, config={"script": family})
    results = load_env(tmp_path)
    assert [each.name for each in results.settings if not each.base] == ["Base", "dron"]
    colours = make_palette(family for each in results.settings for family in each.families)
    panels = make_curve_chart(results, colours, "return", "timestep", "Return").draw().axes
    legends = {panel.get_title(): [text.get_text() for text in panel.get_legend().texts] for panel in panels}
    assert legends["mappo"] == ["Base", "RECO ξ=0.1 κ=20", "mappo", "ppo", "rmappo"] and len(legends) == 5
    assert len({colours[name] for name in FAMILY_BY_ALGORITHM}) == 10


def test_an_env_with_sides_gets_each_agents_return(tmp_path):
    write_run(tmp_path, np.tile([3, 3, -7], (20, 1)), seats=[BASE] * 3, agents="abc")
    results = load_env(tmp_path)
    assert make_agent_table(results).cells == [["Base", "3.00", "3.00", "−7.00"]]
    assert make_curve_chart(results, make_palette([]), "return_c", "timestep", "").draw().axes[0].lines[
        0
    ].get_ydata() == pytest.approx(-7)
