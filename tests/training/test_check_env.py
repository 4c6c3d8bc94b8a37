"""What `ppo-check-game` prints."""

import shlex

import pytest
from gymnasium import spaces
from training_support import ROOT, pixel, ram, read_error_line
from user_envs import Configurable

from decentralised_ppo.training.check_env import main


def run_check(capsys, *argv):
    assert main([*argv, "--seconds", "0.3"]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_it_describes_each_agent_and_the_episodes(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = run_check(capsys, "user_envs:Relay")
    a, b, c = text.split("\n\n")[1].split("  spaces")[1:]
    assert "Box(0.0, 99.0, (1,), float32) and Discrete(3)" in a
    assert "a vector of 1; 1 to 4" in a and "rewards       0 to 5" in a
    assert "a vector of 1; always 2" in b and "rewards       always 0" in b and "3 to 5" in c
    assert "ended, of length 5\n" in text and "steps a second" in text and "resuming  is exact" in text
    assert "a seed repeats, and other seeds played the same" in text
    assert text.endswith("  python ppo_decentralised_ram.py --env-id user_envs:Relay\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("user_envs:Dice", ["other seeds give other episodes", "is exact"]),
        ("user_envs:Dice --env-kwargs source=system", ["does NOT repeat", "restarts the episodes"]),
        ("toy_envs --env-kwargs length=1000000", ["none ended"]),
        ("toy_envs:Ragged", ["4, with a mask"]),
        ("toy_envs:Screen", ["an image of 3×84×84", "pixel"]),
        ("simple_spread", ["a vector of 12", "is exact"]),
    ],
)
def test_it_reports_the_properties_of_an_env(arguments, phrases, capsys):
    text = run_check(capsys, *arguments.split())
    assert all(phrase in text for phrase in phrases), text


@pytest.mark.slow
@pytest.mark.parametrize("value", [1, 2])
def test_it_notes_values_outside_the_space(value, capsys):
    Configurable.case = {"space": spaces.Box(0, 1, (1,)), "observation": [value]}
    assert ("outside the space" in run_check(capsys, "user_envs:Configurable")) == (value > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_arguments", "script"), [('toy_envs --env-kwargs "fault=it\'s 5" --frame-skip 2', ram), ("toy_envs:Screen", pixel)]
)
def test_the_printed_command_gives_the_same_spec(env_arguments, script, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program, *argv = shlex.split(run_check(capsys, *shlex.split(env_arguments)).splitlines()[-1])
    assert program == script.__name__.replace("_", "-")
    assert script.parse_args(argv).game_spec() == script.parse_args(["--env-id", *shlex.split(env_arguments)]).game_spec()


def test_a_faulty_env_gets_a_one_line_error(capsys):
    assert main(["user_envs:Faulty", "--env-kwargs", "fault=old_step"]) == 1
    assert "old API" in read_error_line(capsys)
