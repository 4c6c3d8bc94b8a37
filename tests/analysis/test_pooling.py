"""Runs are pooled and compared only if they agree in code, environment, settings and training length."""

import numpy as np
import pytest
from scipy import stats
from synthetic_runs import (
    BASE,
    COPY,
    RECO,
    SHANNON,
    load_env,
    load_envs,
    write_evaluation,
    write_match,
    write_run,
    write_seeds,
)

from decentralised_ppo.analysis.comparisons import compare_settings, compute_estimates
from decentralised_ppo.analysis.crossplay import read_crossplay
from decentralised_ppo.analysis.sides import COMPETITIVE
from decentralised_ppo.errors import Stop
from decentralised_ppo.report import crossplay_tables, csv_rows, tables, verdict

RECO_NAME = "RECO ξ=0.1 κ=20"
TAG = ("adversary_0", "adversary_1", "agent_0")
LONG = {"total_timesteps": 2000, "num_envs": 1, "num_steps": 100}


def get_final_returns(env):
    return {setting.name: list(setting.get_sample("final_return")) for setting in env.settings}


def get_base_names(env):
    return {setting.name: setting.base and setting.base.name for setting in env.settings}


def make_stopped_config(timesteps, status="stopped"):
    return {"status": status, "stopped_at": timesteps}


def test_a_copy_is_never_pooled_and_is_compared_with_stock_base(tmp_path):
    write_run(tmp_path, [1], 1)
    write_run(tmp_path, [2], 2, config={"code": None, "script_hashes": ["5bf8f5a9dd958cf8"]})  # a released stock script
    write_run(tmp_path, [3], 3, config=COPY, my_flag=1)
    write_run(tmp_path, [4], 4, config=COPY | {"script_name": "renamed.py"}, my_flag=1)
    write_run(tmp_path, [5], 1, [RECO], config=COPY, my_flag=1)
    write_run(tmp_path, [6], 5, config={"code": ["bbbbbbbbbbbb"]})  # the stock file, edited in place
    write_run(tmp_path, [7], 6, config={"code": ["stock-1", "bbbbbbbbbbbb"]})  # and edited in the middle of this run
    (env,), warnings = load_envs(tmp_path)
    assert get_final_returns(env) == {
        "Base": [1, 2],
        "Base (my_copy.py)": [3, 4],
        "Base (ppo_decentralised_ram.py@bbbbbb)": [6],
        "Base (ppo_decentralised_ram.py@stock-1+bbbbbb)": [7],
        f"{RECO_NAME} (my_copy.py)": [5],
    }
    assert list(get_base_names(env).values()) == [None, *["Base"] * 4] and not warnings
    assert [comparison.name for comparison in compare_settings(env)] == list(get_final_returns(env))[1:]


def test_without_a_stock_base_a_copy_is_compared_only_with_its_own(tmp_path):
    write_run(tmp_path, [1], config=COPY)
    write_run(tmp_path, [2], seats=[RECO], config=COPY)
    write_run(tmp_path, [3], seats=[RECO], config=COPY | {"code": ["cccccccccccc"]})
    assert get_base_names(load_env(tmp_path)) == {
        "Base (my_copy.py@aaaaaa)": None,
        f"{RECO_NAME} (my_copy.py@aaaaaa)": "Base (my_copy.py@aaaaaa)",
        f"{RECO_NAME} (my_copy.py@cccccc)": None,
    }


def test_each_env_version_is_a_separate_group(tmp_path):
    write_run(tmp_path, [1], 1)
    write_run(tmp_path, [2], 2, config={"game_hashes": ["111111aa"]})
    assert get_final_returns(load_env(tmp_path)) == {"Base": [1, 2]}
    write_run(tmp_path, [3], 3, config={"game_hashes": ["222222aa"]})
    write_run(tmp_path, [4], 4, config={"game_hashes": ["111111aa", "222222aa"]})
    assert {env.name: get_final_returns(env)["Base"] for env in load_envs(tmp_path)[0]} == {
        "game (source=unrecorded)": [1],
        "game (source=111111)": [2],
        "game (source=222222)": [3],
        "game (source=111111+222222)": [4],
    }


def test_precisions_and_env_package_versions_are_pooled_and_listed(tmp_path):
    def make_start(precision, mpe2, torch):
        return {"precision": precision, "versions": {"mpe2": mpe2, "torch": torch}}

    write_run(tmp_path, [1], 1, config=make_start("float32", "1.2", "2.11"))
    write_run(
        tmp_path,
        [2],
        2,
        config=make_start("float32", "1.3", "2.13") | {"earlier_starts": [make_start("bfloat16", "1.3", "2.13")]},
    )
    env = load_env(tmp_path)
    assert get_final_returns(env) == {"Base": [1, 2]}
    assert verdict.make_verdict(env, [])["Pooled and compared, though they differ in"] == [
        "mpe2: 1.2 in 1 run (1 of Base); 1.3 in 1 run (1 of Base)",
        "precision: float32 in 1 run (1 of Base); bfloat16 then float32 in 1 run (1 of Base)",
    ]
    assert [row["ran_with_mpe2"] for row in csv_rows.make_run_rows([env])] == ["1.2", "1.3"]


def test_a_resumed_seed_counts_at_both_lengths(tmp_path):
    curve = np.arange(200.0)
    for root, rows, config in (("study", 200, {}), ("cut", 80, make_stopped_config(800))):
        write_run(tmp_path / root, curve[:rows], 1, updates={"entropy_a": curve[:rows:10]}, config=config, **LONG)
    study = tmp_path / "study"
    write_run(study, curve[:80] + 1, 2, config=make_stopped_config(800), **LONG)
    write_run(study, curve[:130] + 2, 3, config=make_stopped_config(800, "running"), **LONG)
    write_run(study, curve[:130], 4, config={"status": "running"}, **LONG)
    write_run(study, curve[:80] + 10, 1, [RECO], config=make_stopped_config(800), **LONG)
    (short, complete), warnings = load_envs(study, every_length=True)
    assert (short.name, complete.name, warnings) == ("game, first 800 timesteps", "game", [])
    assert get_final_returns(short) == {"Base": [75.5, 76.5, 77.5], RECO_NAME: [85.5]}
    assert compare_settings(short)[0].difference.mean == 9
    assert short.settings[0].seeds[0].values == load_env(tmp_path / "cut").settings[0].seeds[0].values
    assert get_final_returns(complete) == {"Base": [189.5]}
    assert verdict.make_verdict(complete, [])["Runs"] == [
        "1 finished, in 1 setting; not counted: 2 unfinished, 1 stopped earlier"
    ]
    assert get_final_returns(load_env(study)) == get_final_returns(short)


def test_one_stop_with_different_batches_is_one_length(tmp_path):
    write_run(tmp_path, np.arange(80.0), config=make_stopped_config(800), **LONG)
    write_run(
        tmp_path, np.arange(84.0), seats=(), algorithm="QMIX", config=make_stopped_config(840), **LONG | {"num_steps": 40}
    )
    (env,), _ = load_envs(tmp_path, every_length=True)
    assert get_final_returns(env) == {"Base": [75.5], "QMIX": [75.5]} and get_base_names(env)["QMIX"] == "Base"


def test_an_env_with_sides_is_tested_per_side(tmp_path):
    for seats, adversary_return in (([BASE], 1), ([RECO], 9)):
        for seed in range(3):
            write_run(
                tmp_path,
                [[adversary_return + seed, adversary_return, -adversary_return - seed / 2]],
                seed,
                seats * 3,
                agents=TAG,
            )
    env = load_env(tmp_path)
    comparisons = compare_settings(env)
    assert [(verdict.format_finding(env, comparison), comparison.difference.mean) for comparison in comparisons] == [
        ("For adversary: Higher return than with base", 16),
        ("For agent: Lower return than with base", -8),
    ]
    assert comparisons[0].p == pytest.approx(stats.ttest_ind([18, 19, 20], [2, 3, 4], equal_var=False).pvalue)
    assert tables.make_results_table(
        env, {setting: compute_estimates(env, setting) for setting in env.finished_settings}
    ).header[2:4] == [
        "Final return of adversary",
        "Final return of agent",
    ]


@pytest.mark.parametrize(
    ("agents", "weights", "options", "sides"),
    [
        (("wolf_0", "wolf_1", "sheep_0"), (1, 1, -1), {}, ["wolf", "sheep"]),
        (("wolf_0", "wolf_1", "sheep_0"), (1, 1, -2), {}, ["wolf", "sheep"]),  # zero-sum, but the first two are not opponents
        (("speaker_0", "listener_0"), (1, 1), {}, []),
        (("first_0", "second_0"), (2, -1), {}, []),
        (("p_0", "p_1"), (2, -1), {"sided": ["game"]}, ["p_0", "p_1"]),
    ],
)
def test_sides_are_found_from_roles_and_returns(tmp_path, agents, weights, options, sides):
    write_run(tmp_path, np.outer(np.random.default_rng(0).random(50), weights), seats=[BASE] * len(agents), agents=agents)
    env = load_env(tmp_path, **options)
    assert (list(env.sides), env.competitive) == (sides, False)


@pytest.mark.parametrize("name", [f"{RECO_NAME} (gamma=0.9)", "reco_xi=0.1_kappa=20", "reco"])
def test_any_setting_can_be_the_reference(tmp_path, name):
    write_seeds(tmp_path, [10, 11, 12])
    write_seeds(tmp_path, [20, 21, 22], [RECO], gamma=0.9)
    write_seeds(tmp_path, [5, 6], [SHANNON], total_timesteps=5)
    env = load_env(tmp_path, reference=name)
    base, shannon = compare_settings(env)
    assert (base.difference.mean, verdict.format_finding(env, base)) == (-10, f"Worse than {RECO_NAME} (gamma=0.9)")
    assert shannon.difference is None and "total_timesteps" in shannon.untested_reason


@pytest.mark.parametrize(("env_id", "expected"), [("pong", True), ("lee_pong", True), ("cooperative_pong", False)])
def test_pong_is_competitive_although_it_is_not_zero_sum(tmp_path, env_id, expected):
    write_run(tmp_path, [[3, -4]], env_id=env_id)
    assert load_env(tmp_path, competitive=COMPETITIVE).competitive == expected


def test_a_reference_must_be_one_setting(tmp_path):
    for gamma in (0.9, 0.5):
        write_seeds(tmp_path, [1], gamma=gamma)
    with pytest.raises(Stop, match=r"give one of: Base \(gamma=0.5\); Base \(gamma=0.9\)"):
        load_envs(tmp_path, reference="base")


def test_a_round_robin_method_can_be_the_reference(tmp_path):
    write_match(tmp_path, SHANNON, RECO, [3, 5])
    write_match(tmp_path, RECO, SHANNON, [-1, -3])
    (comparison,) = compare_settings(load_env(tmp_path, reference="reco"))
    assert (comparison.name, comparison.difference.mean) == (f"Shannon ξ=−0.2 against {RECO_NAME}", 3)


def read_self_play_returns(tmp_path, *extras):
    """Evaluate players of base that differ in seed and in `extras`. Each one's team return is its seed."""
    players = [(BASE, seed, extra) for seed, extra in enumerate(extras)]
    matches = {(seed, seed): (seed, 0) for seed in range(len(players))}
    crossplay = read_crossplay(write_evaluation(tmp_path / "evaluation.json", players, matches))
    return crossplay, {lineup.methods[0]: list(lineup.values["return"]) for lineup in crossplay.lineups}


def test_crossplay_excludes_unfinished_runs(tmp_path):
    running, failed = {"status": "running", "timesteps": 0}, {"status": "failed", "timesteps": 50}
    crossplay, returns = read_self_play_returns(tmp_path, running, {}, {}, failed)
    assert returns == {"Base": [1, 2]}
    assert [row[1:3] for row in crossplay_tables.make_excluded_players_table(crossplay).cells] == [
        ["running", "0"],
        ["failed", "50"],
    ]
    assert (crossplay_tables.make_lineup_table(crossplay).name, crossplay.kind) == ("self-play", "self-play")
    assert read_self_play_returns(tmp_path, running, failed)[1] == {
        "Base (timesteps=0), unfinished": [0],
        "Base (timesteps=50), unfinished": [1],
    }


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ({}, COPY, ["Base", "Base (my_copy.py)"]),
        ({"status": "stopped", "timesteps": 40}, {}, ["Base (timesteps=40)", "Base (timesteps=all)"]),
        ({"game_hashes": ["1"]}, {"game_hashes": ["2"]}, ["Base (env_source=1)", "Base (env_source=2)"]),
        ({}, {"code": ["stock-1"], "game_hashes": ["2"]}, ["Base"]),
    ],
)
def test_crossplay_pools_only_equivalent_players(tmp_path, first, second, names):
    assert list(read_self_play_returns(tmp_path, first, second)[1]) == names


def test_crossplay_reports_each_side(tmp_path):
    path = write_evaluation(tmp_path / "evaluation.json", [(BASE, 1)], {(0, 0, 0): (4, 5, -7)}, agents=TAG)
    (row,) = crossplay_tables.make_lineup_table(read_crossplay(path)).rows
    assert (row["Return of adversary"], row["Return of agent"]) == ("9.00", "−7.00") and "Team return" not in row
