"""--best-from, on tuning studies whose results are known."""

import numpy as np
import pytest
from sweep_support import BASE_METHOD, WITH_FLAG, collect_methods, with_regulariser, write_copy
from synthetic_runs import BASE, COPY, RECO, SHANNON, write_match, write_run, write_seeds
from training_support import SMALL, read_error_line

from decentralised_ppo.baselines import mappo
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.sweep.cli import main

pytestmark = [pytest.mark.usefixtures("temporary_cwd"), pytest.mark.slow]
pytest_plugins = ["sweep_fixtures"]
SPREAD = {"env_id": "simple_spread"}


def test_best_from_ranks_by_mean_final_return_and_takes_fresh_seeds(dry_run, capsys):
    write_seeds("tuned", [-20, -22], [("reco", 0.1, 2.0)], **SPREAD)
    write_seeds("tuned", [-10, -40], [("reco", 0.1, 20.0)], **SPREAD)  # the best single seed
    write_run("tuned", [0] * 18 + [-30] * 2, 1, [("reco", 0.05, 2.0)], **SPREAD)  # the best until the end
    write_seeds("tuned", [-5], [("reco", 0.3, 2.0)], **SPREAD)  # the best, where it survived
    write_run("tuned", [-5], 1, [("reco", 0.3, 2.0)], config={"status": "failed"}, **SPREAD)
    write_seeds("tuned", [-9], [("reco", 0.7, 2.0)], env_id="another")
    runs = dry_run("ablate simple_spread --best-from tuned --methods reco")
    assert collect_methods(runs) == {("reco", 0.1, 2)} and len(runs) == 100 and min(run.seed for run in runs) == 1001
    dry_run("seeds simple_spread --best-from tuned --methods base reco --seeds 1 5")
    assert "seeds [1] chose" in dry_run.stderr

    assert main(["seeds", "simple_spread", "--best-from", "tuned", "--methods", "shannon"]) == 1
    assert "no finished run of shannon" in read_error_line(capsys)
    assert collect_methods(dry_run("seeds simple_spread --best-from tuned --seeds 9")) == {BASE_METHOD, ("reco", 0.1, 2)}


def test_best_from_a_competitive_env_ranks_by_lead_at_both_agent_indices(dry_run, capsys):
    weak, strong = ("reco", 0.1, 20.0), ("reco", 0.01, 20.0)
    write_run("alone", np.tile([1, -1], (20, 1)), 1, [weak], env_id="toy_envs")
    assert main(["seeds", "toy_envs", "--best-from", "alone", "--best-by", "lead"]) == 1
    assert "round robin" in read_error_line(capsys)
    for first, second, distance in [(weak, BASE, 6), (BASE, weak, 10), (strong, BASE, 5), (BASE, strong, 1)]:
        write_match("matches", first, second, [distance], env_id="toy_envs")
    assert collect_methods(dry_run("round-robin toy_envs --best-from matches --methods base reco --seeds 9")) == {
        BASE_METHOD,
        strong,
    }


def test_a_tuned_extension_is_carried_over_without_being_named(dry_run):
    write_seeds("tuned", [-7], [("gini_neg", 0.2, None)], **SPREAD)
    assert [run.regulariser[0] for run in dry_run("seeds simple_spread --best-from tuned --seeds 9")] == ["base", "gini_neg"]


def test_each_method_carries_all_that_varied_and_nothing_else(dry_run, capsys):
    for final, method, rate, anneal, kl in [
        (-9, BASE, 1e-3, True, None),
        (-8, BASE, 1e-4, False, 0.1),
        (-7, RECO, 1e-3, True, None),
        (-9, RECO, 1e-4, True, None),
        (-8, ("reco", 0.2, 20.0), 1e-4, False, None),
    ]:
        write_seeds("tuned", [final], [method], learning_rate=rate, anneal_lr=anneal, target_kl=kl, gamma=0.5, **SPREAD)
    runs = dry_run("seeds simple_spread --best-from tuned --seeds 9")
    actual = [(run.xi[0], run.learning_rate, run.anneal_lr, run.target_kl, run.gamma) for run in runs]
    assert actual == [(0, 1e-4, False, 0.1, 0.99), (0.1, 1e-3, True, None, 0.99)]
    assert dry_run.stderr.count("add after the --: --gamma 0.5 --reading 1\n") == 1

    for flags, message in [
        ("seeds simple_spread --best-from tuned -- --learning-rate 1", "chooses --learning-rate"),
        ("seeds simple_spread --best-from tuned --grid anneal-lr=true", "chooses --anneal-lr"),
        ("round-robin simple_spread --best-from tuned", "differ in --learning-rate"),
    ]:
        assert main(flags.split()) == 1 and message in capsys.readouterr().err.splitlines()[-1]


def test_an_ablation_study_chooses_among_runs_that_are_not_ablated(dry_run):
    write_seeds("tuned", [-9], [RECO], carry_omega=True, **SPREAD)
    write_seeds("tuned", [-1], [("reco", 0.2, 20.0)], carry_omega=False, **SPREAD)
    runs = dry_run("ablate simple_spread --best-from tuned --seeds 9")
    assert collect_methods(runs) == {RECO} and sum(run.carry_omega for run in runs) == 4
    (run,) = dry_run("seeds simple_spread --best-from tuned --seeds 9 --methods reco")
    assert (run.xi[0], run.carry_omega) == (0.2, False)


def test_a_copy_is_ranked_on_its_own_runs_with_its_own_flags(dry_run, capsys, tmp_path):
    write_copy("my_copy.py", with_regulariser(0.5), WITH_FLAG)
    parse = load_script(tmp_path / "my_copy.py").parse_args
    write_seeds("tuned", [-3], [("mine", 0.5, None)], widths=[1], config=COPY, **SPREAD)
    write_seeds("tuned", [-2], [("mine", 0.25, None)], widths=[2, 3], config=COPY, **SPREAD)
    write_seeds("tuned", [-1], [RECO], widths=[1], config=COPY, **SPREAD)
    (run,) = dry_run("seeds simple_spread --best-from tuned --seeds 9 --script my_copy.py --methods mine", parse=parse)
    assert (run.xi[0], run.widths) == (0.25, (2, 3))

    assert main(["seeds", "simple_spread", "--best-from", "tuned"]) == 1
    assert "trained by my_copy.py" in read_error_line(capsys)
    write_seeds("tuned", [-5], [("reco", 0.3, 20.0)], **SPREAD)
    assert collect_methods(dry_run("seeds simple_spread --best-from tuned --seeds 9 --methods reco")) == {("reco", 0.3, 20)}


def test_baselines_are_ranked_too(dry_run):
    for final, algorithm, rate, shared in [(-5, "MAPPO", 0.1, True), (-4, "MAPPO", 0.2, False), (-1, "PPO", 0.3, True)]:
        config = {"script": "baselines/mappo"}
        write_seeds(
            "tuned", [final], (), algorithm=algorithm, learning_rate=rate, share_parameters=shared, config=config, **SPREAD
        )
    runs = dry_run("seeds simple_spread --best-from tuned --seeds 9", small="", parse=mappo.parse_args)
    actual = {run.algorithm: (run.learning_rate, run.share_parameters) for run in runs}
    assert actual == {"MAPPO": (0.2, False), "PPO": (mappo.Args.learning_rate, None)}


def test_self_play_is_ranked_by_how_even_it_is(dry_run):
    for xi, distances, length in [
        (0.1, [9, -9], 10),
        (0.2, [3, 3], 10),
        (0.3, [2, -1], 10),
        (0.4, [-2, 1], 20),
        (0.5, [-8], 10),
    ]:
        method = ("reco", xi, 20.0)
        write_match("alone", method, method, distances, lengths=length, env_id="toy_envs")
    study = "seeds toy_envs --best-from alone --methods reco --seeds 9"
    assert collect_methods(dry_run(study)) == {("reco", 0.4, 20)} and "gap in self-play 1.5" in dry_run.stderr
    write_match("alone", RECO, SHANNON, [1], env_id="toy_envs")
    assert collect_methods(dry_run(study)) == {RECO}
    assert collect_methods(dry_run(f"{study} --best-by even")) == {("reco", 0.4, 20)}


def test_runs_that_were_stopped_are_ranked_at_their_common_length(dry_run):
    write_run("tuned", [-2] * 10, 1, [RECO], config={"status": "stopped", "stopped_at": 100}, **SPREAD)
    write_run("tuned", [-3] * 10 + [-1] * 10, 1, [("reco", 0.2, 20.0)], **SPREAD)
    assert collect_methods(dry_run("seeds simple_spread --best-from tuned --methods reco --seeds 9")) == {RECO}
    assert "at 100 timesteps" in dry_run.stderr


@pytest.mark.parametrize(
    "other, message", [({"total_timesteps": 400}, "--total-timesteps"), ({"env_kwargs": {"N": 3}}, "cannot be compared")]
)
def test_unlike_runs_are_not_ranked(other, message, capsys):
    write_seeds("tuned", [-1], [RECO], total_timesteps=200, **SPREAD)
    write_seeds("tuned", [-2], [RECO], **{"total_timesteps": 200} | SPREAD | other)
    assert main(f"seeds simple_spread --best-from tuned -- {SMALL}".split()) == 1 and message in read_error_line(capsys)


def test_an_env_with_sides_is_not_ranked(capsys):
    write_run(
        "tuned",
        np.tile([3, 3, -7], (20, 1)),
        seats=[BASE] * 3,
        agents=("adversary_0", "adversary_1", "agent_0"),
        env_id="simple_tag",
    )
    assert main(["seeds", "simple_tag", "--best-from", "tuned"]) == 1 and "side" in read_error_line(capsys)
