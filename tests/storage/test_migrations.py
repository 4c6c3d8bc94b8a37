"""Configs, evaluation files and studies of earlier releases. Every expected hash was printed by the release that it names."""

import json
import shutil
from pathlib import Path

import pytest
from sweep_support import edit_file, train_in_process
from training_support import BATCH, ROOT, count_logged_updates, ram, read_error_line

from decentralised_ppo.baselines import mappo
from decentralised_ppo.storage.migrations import complete_settings, get_hashed_settings, migrate_config
from decentralised_ppo.storage.run_config import read_config, read_json
from decentralised_ppo.storage.run_directory import read_checkpoint
from decentralised_ppo.sweep import cli

pytestmark = pytest.mark.usefixtures("temporary_cwd")
pytest_plugins = ["sweep_fixtures"]
DATA_DIRECTORY = ROOT / "tests/data"
OLD_ENV_ID, NEW_ENV_ID = "scripts.baselines.games:simple_reference", "lee_simple_reference"


def read_files(directory):
    """Return the contents of every file but TensorBoard's columns, which each sweep rewrites."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".hparams"}


def assert_rejected(command, message, study_directory, capsys):
    files_before = read_files(study_directory)
    capsys.readouterr()
    assert cli.main(command.split()) == 1
    assert message in read_error_line(capsys) and read_files(study_directory) == files_before


# -------------------------------------------------------- Configs --------------------------------------------------------


def test_a_config_of_release_0_1_gets_the_values_that_it_trained_with():
    stored = json.loads((DATA_DIRECTORY / "format_1/simple_spread/config.json").read_text())
    config = read_config(DATA_DIRECTORY / "format_1/simple_spread")
    assert config["settings"].items() >= {"recipe": "source", "reading": 1, "adapter_rules": 1, "encoder_size": 0}.items()
    assert (config["code"], config["script_name"], config["stopped_at"]) == (["stock-1"], "ppo_decentralised_ram.py", None)
    assert get_hashed_settings(config["settings"]) == stored["settings"]
    assert migrate_config(dict(config)) == config


@pytest.mark.parametrize(("algorithm", "expected"), [("CommNet", {"norm_messages": False}), ("MAPPO", {})])
def test_a_baseline_gets_only_its_own_later_settings(algorithm, expected):
    stored = {"env_id": "pong", "algorithm": algorithm}
    common = {"init_from": None, "adapter_rules": 1, "action_bins": 11, "shaping_timesteps": 0, "composite_spaces": None}
    common |= {"partners": None, "train_agents": None, "global_state": False}
    assert complete_settings(stored) == stored | common | expected


@pytest.mark.parametrize("name", ["pong", "space_invaders", "simple_reference", "simple_tag"])
def test_a_renamed_env_is_renamed_everywhere_and_hashed_as_before(name):
    old_id, new_id = f"scripts.baselines.games:{name}", f"lee_{name}"
    stored = {"env_id": old_id, "algorithm": "DQN", "init_from": f"{old_id}-0123abcd"}
    config = migrate_config({"settings": stored, "init_from": {"name": f"{old_id}-0123abcd"}})
    assert config["settings"]["env_id"] == new_id
    assert config["settings"]["init_from"] == config["init_from"]["name"] == f"{new_id}-0123abcd"
    assert get_hashed_settings(config["settings"]) == stored

    Path("evaluation.json").write_text(json.dumps({"format": 1, "kind": "evaluation", "env_id": old_id}))
    assert read_json(Path("evaluation.json"))["env_id"] == new_id


def test_a_users_env_with_a_similar_name_is_not_renamed():
    assert get_hashed_settings({"env_id": "lee_maze"}) == {"env_id": "lee_maze"}
    assert complete_settings({"env_id": "scripts.baselines.games:maze"})["env_id"] == "scripts.baselines.games:maze"


@pytest.mark.parametrize(
    ("main", "flags"), [(ram.main, f"--env-id {OLD_ENV_ID}"), (cli.main, f"seeds {OLD_ENV_ID} --methods mappo")]
)
def test_the_old_env_name_gets_one_line_with_the_new_one(main, flags, capsys, tmp_path):
    assert main(flags.split()) == 1
    assert f"is now named {NEW_ENV_ID}" in read_error_line(capsys) and not list(tmp_path.iterdir())


# ------------------------------------------------ A study of release 0.5.1 ------------------------------------------------

STOCK_COMMAND, EDITED_COMMAND, BASELINE_COMMAND = (
    command.replace(OLD_ENV_ID, NEW_ENV_ID).replace(" -- ", " --out study -- ")
    for command in json.loads((DATA_DIRECTORY / "release_0_5_1/commands.json").read_text())["study"]
)
BASELINE_RUN = "scripts.baselines.games_simple_reference_51adc1a1/mappo/seed_1"


@pytest.fixture
def study_0_5(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "release_0_5_1/study.zip", tmp_path / "study")
    return tmp_path / "study"


def read_entry_point(run):
    return Path(run.command[run.command.index("--env-id") - 1])


def has_current_package(script):
    return (script.parent / "decentralised_ppo/storage/migrations.py").exists()


def test_a_checkpoint_that_names_the_old_env_belongs_to_its_config(study_0_5):
    assert read_config(study_0_5 / BASELINE_RUN)["settings"]["env_id"] == NEW_ENV_ID
    assert read_checkpoint(study_0_5 / BASELINE_RUN)["update"] == 2


@pytest.mark.slow
def test_a_study_of_release_0_5_continues_with_the_current_package(study_0_5, plan_runs):
    files_before = read_files(study_0_5)
    Path("edited.py").write_text("raise SystemExit('the study keeps to its copy')")
    for _ in range(2):  # the second pass finds the snapshots of the first
        runs = [run for command in (STOCK_COMMAND, EDITED_COMMAND, BASELINE_COMMAND) for run in plan_runs(command, small="")]
        assert {run.run_directory for run in runs} == {path.parent for path in study_0_5.glob("*/*/*/config.json")}
        stock, _, edited, baseline = map(read_entry_point, runs)
        assert stock.read_bytes() == Path(ram.__file__).read_bytes()
        assert edited.read_bytes() == (study_0_5 / "code/edited/edited.py").read_bytes()
        assert all(map(has_current_package, (stock, edited, baseline)))
        assert len(list(study_0_5.glob("code/*"))) == 6
    assert read_files(study_0_5).items() >= files_before.items()


@pytest.mark.slow
def test_the_new_env_name_finds_the_default_directory_of_the_old_one(study_0_5, dry_run):
    study_directory = Path("studies/seeds_scripts.baselines.games_simple_reference").absolute()
    shutil.copytree(study_0_5, study_directory)
    dry_run(BASELINE_COMMAND.replace(" --out study", ""), small="", parse=mappo.parse_args)
    assert dry_run.run_directories == [study_directory / BASELINE_RUN]


@pytest.mark.slow
def test_a_copy_of_a_baseline_keeps_its_hash_though_the_shared_files_have_changed(study_0_5, plan_runs):
    shutil.copy(DATA_DIRECTORY / "release_0_5_1/scripts/mappo.txt", "my_mappo.py")
    edit_file("my_mappo.py", "    hidden_size: Size = 64", "    retries: int = 1\n    hidden_size: Size = 64")
    old_snapshot = (study_0_5 / "code/baselines").rename(study_0_5 / "code/my_mappo")
    shutil.copy("my_mappo.py", old_snapshot)
    (old_snapshot / "origin.json").write_text('"../my_mappo.py"')
    command = BASELINE_COMMAND.replace(" -- ", " --script my_mappo.py -- ")
    (run,) = plan_runs(command, small="")
    assert run.run_directory.parents[1].name.endswith("_d4272d12")
    shutil.rmtree(old_snapshot)
    assert plan_runs(command, small="")[0].run_directory == run.run_directory


@pytest.mark.slow
def test_an_unedited_copy_of_an_earlier_release_continues_with_the_stock_script(study_0_5, plan_runs):
    shutil.copy(DATA_DIRECTORY / "release_0_5_1/scripts/ppo_decentralised_pixel.txt", study_0_5 / "code/edited/edited.py")
    (run,) = plan_runs("seeds toy_envs:Screen --script edited.py --methods base --seeds 1 --out study")
    assert read_entry_point(run).name == "ppo_decentralised_pixel.py"


@pytest.mark.slow
def test_edited_code_that_cannot_continue_is_rejected(study_0_5, capsys):
    (study_0_5 / "code/edited/decentralised_ppo/training/fusing.py").unlink()  # as in release 0.3's package
    assert_rejected(EDITED_COMMAND, "an edited script of release 0.3", study_0_5, capsys)
    edit_file(study_0_5 / "code/baselines/decentralised_ppo/baselines/mappo.py", "1e-8", "1e-6")
    assert_rejected(BASELINE_COMMAND, "edited baselines", study_0_5, capsys)


# ------------------------------------------------ Studies of 0.2 and 0.3 ------------------------------------------------

# Release 0.2.1 stopped the archive's only run after 4 of its 40 updates. These are that run's flags and directory, and the
# hashes that the same release gave to two other commands.
FLAGS_0_2 = "--no-cuda --num-envs 4 --num-steps 32 --update-epochs 1 --precision float32 --checkpoint-seconds 100"
PPO_FLAGS_0_2 = f"{FLAGS_0_2} --bptt-steps 8 --num-minibatches 2 --actor-size 24 --critic-size 16"
THREE_AGENTS = "seeds simple_spread --out study --methods base --seeds 1 2 -- --total-timesteps 5120 --env-kwargs N=3"
THREE_AGENTS_DIRECTORY = "simple_spread_env_kwargs=_N_3_total_timesteps=5120_num_envs=4_num_steps=32_p_4c3b4c9d/base"
MAPPO, MAPPO_HASH = f"seeds {NEW_ENV_ID} --out study --methods mappo --seeds 1 -- --total-timesteps 5120", "b5220d5a"
TWO_AGENTS, TWO_AGENTS_HASH = "seeds simple_spread --out study --seeds 1 --methods base -- --total-timesteps 25600", "68ba7af1"


@pytest.fixture
def study_0_2(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "study_0_2.zip", tmp_path / "study")
    return tmp_path / "study"


@pytest.mark.slow
def test_a_study_of_release_0_2_keeps_its_directories_and_defaults(study_0_2, plan_runs, monkeypatch):
    old_code = {path: content for path, content in read_files(study_0_2).items() if path.suffix == ".py"}
    assert plan_runs(MAPPO, small=FLAGS_0_2)[0].run_directory.parents[1].name.endswith(MAPPO_HASH)
    assert plan_runs(TWO_AGENTS, small=PPO_FLAGS_0_2)[0].run_directory.parents[1].name.endswith(TWO_AGENTS_HASH)

    first, second = (study_0_2 / THREE_AGENTS_DIRECTORY / f"seed_{seed}" for seed in (1, 2))
    episodes_before = (first / "episodes.csv").read_bytes()
    monkeypatch.setattr(cli, "run_locally", train_in_process)
    for update_count in (5, 6):  # in the second pass, no run is left as release 0.2 wrote it
        assert cli.main(f"{THREE_AGENTS} {PPO_FLAGS_0_2} --stop-at {update_count * BATCH}".split()) == 0
        assert count_logged_updates(first) == count_logged_updates(second) == update_count
    assert (first / "episodes.csv").read_bytes().startswith(episodes_before)
    settings = json.loads((second / "config.json").read_text())["settings"]
    assert settings == read_config(first)["settings"] | {"seed": 2}
    assert (settings["recipe"], settings["clip_rewards"]) == ("source", True)
    assert read_files(study_0_2).items() >= old_code.items()

    (new_run, _) = plan_runs(THREE_AGENTS.replace("--out study", "--out new"), small=PPO_FLAGS_0_2)
    assert "--recipe" not in new_run.command and "--clip-rewards" not in new_run.command


@pytest.mark.slow
def test_stock_runs_never_join_those_of_an_edited_script_of_release_0_2(study_0_2, plan_runs, capsys):
    script = study_0_2 / "ppo_decentralised_ram.py"
    edit_file(script, "REGULARISERS = {\n", 'REGULARISERS = {\n    "tsallis_neg": Regulariser(shannon, xi=0.001),\n')
    (config_path,) = study_0_2.glob("*/*/*/config.json")
    edit_file(config_path, "3311a0cf7853", "aaaaaaaaaaaa")  # the hash of the script that trained the run
    for command in (TWO_AGENTS, MAPPO):
        assert_rejected(command, "an edited script of release 0.2", study_0_2, capsys)
    script.rename("my_script.py")
    assert plan_runs(THREE_AGENTS, small=PPO_FLAGS_0_2)[0].run_directory != config_path.parent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "former_flag"), [("reco_neg", "--reading 1"), ("commnet", "--norm-messages False --global-state False")]
)
def test_a_study_of_release_0_3_keeps_the_defaults_that_have_changed(method, former_flag, plan_runs):
    command = f"seeds simple_spread --out study --seeds 1 --methods {method} --"
    (original,), (new,) = (plan_runs(f"{command} {flags}", small="--no-cuda") for flags in (former_flag, "--threads 1"))
    Path("study/study.json").write_text('{"format": 1, "released": false, "edited": false}')
    (resumed,) = plan_runs(f"{command} --threads 1", small="--no-cuda")
    assert resumed.run_directory == original.run_directory != new.run_directory and former_flag in " ".join(resumed.command)
