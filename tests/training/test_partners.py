"""Training with frozen partners: who acts, who learns, resuming, trust and bad input."""

import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from evaluation_support import (
    edit_actors,
    edit_config,
    evaluate,
    get_means,
    run_fixture,  # noqa: F401
    set_logits,
    train_baseline,
    write_edited_copy,
)
from training_support import BATCH, ROOT, is_same_run, make_argv, pixel, ram, read_error_line, train, train_until

from decentralised_ppo import load_policy
from decentralised_ppo.baselines import mappo
from decentralised_ppo.errors import Stop
from decentralised_ppo.evaluation.cli import main as evaluate_main
from decentralised_ppo.games import make_games
from decentralised_ppo.policies.loader import Loader
from decentralised_ppo.policies.pool import read_member
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.training import partners, partners_players, partners_pool
from decentralised_ppo.training.flags import describe_args

TOY = "--env-id toy_envs"
FAST_LEARNING = "--learning-rate 0.05 --gamma 0 --clip-coef 0.5 --regulariser base"
# This player keeps state outside tensors: it plays the number of its calls so far, modulo 3.
COUNTING_PLAYER = (
    ("        self.actor = actor\n", "        self.actor, self.calls = actor, []\n"),
    (
        "        return PolicyOutput((logits + noise).argmax(-1),",
        "        self.calls.append(0)\n        return PolicyOutput(torch.full((len(logits),), len(self.calls) % 3),",
    ),
    ("import torch\nfrom", "import torch\nopen('executed', 'w').close()\nfrom"),
)

pytestmark = pytest.mark.slow


@pytest.fixture
def constant_pool(run):
    """In runs/N both agents always play N, which scores 5 N in an episode."""
    for action in range(3):
        set_logits(run(TOY), *[99 * np.eye(3)[action]] * 2)


def randomise_actors(run_directory, seed):
    """Make each action depend on every weight and statistic, and on the agent's memory."""
    generator = torch.Generator().manual_seed(seed)

    def randomise_actor(_, actor):
        for name, value in actor.items():
            value.uniform_(0.5, 2, generator=generator) if name.endswith("std") else value.normal_(0, 0.5, generator=generator)

    edit_actors(run_directory, randomise_actor)
    return run_directory


def describe_run(flags):
    return describe_args(ram.parse_args(make_argv(flags)))


def test_only_the_named_agent_learns_and_each_episode_has_one_partner(constant_pool):
    flags = f"{TOY} --partners runs --train-agents b {FAST_LEARNING}"
    assert train("trained", f"{flags} --snapshots 4", updates=4) == 0
    episodes, updates = pd.read_csv("trained/episodes.csv"), pd.read_csv("trained/updates.csv")
    assert episodes.score_a.value_counts(normalize=True).to_dict() == pytest.approx({0: 1 / 3, 5: 1 / 3, 10: 1 / 3}, abs=0.12)
    assert episodes.score_a[::4].nunique() == 3, "one environment meets every partner"
    assert episodes.score_b.head(20).mean() < 6.5 and episodes.score_b.tail(20).mean() > 8.5
    assert episodes.info_learner_score.equals(episodes.score_b)
    assert updates.entropy_a.isna().all() and updates.entropy_b.notna().all()
    first, last = (torch.load(f"trained/snapshots/{n * BATCH}.pt")["agents"] for n in (1, 4))
    assert [torch.equal(x["actor"]["head.weight"], y["actor"]["head.weight"]) for x, y in zip(first, last)] == [True, False]


def test_by_default_each_agent_learns_in_its_own_environments(run):
    set_logits(run(TOY), [99, 0, 0], [99, 0, 0])
    assert train("trained", f"{TOY} --partners runs {FAST_LEARNING}", updates=4) == 0
    assert read_config(Path("trained"))["settings"]["train_agents"] == ["a", "b"]
    episodes = pd.read_csv("trained/episodes.csv")
    assert not episodes.score_b[::2].any() and not episodes.score_a[1::2].any()
    result = evaluate("trained --actions greedy --episodes 4")
    scores = {tuple(match["seats"]): get_means(match["scores"]) for match in result["matches"]}
    assert scores == {(0, 0): [10, 10], (0, 1): [10, 0], (1, 0): [0, 10]}
    learner, partner = result["players"]
    assert learner["training_partners"] == [partner["identity"]] != [learner["identity"]] and not partner["training_partners"]


@pytest.mark.parametrize(
    ("env", "networks"),
    [
        ("simple_spread", ["", "--recipe tuned", "--recipe tuned --no-recurrent"]),
        ("tictactoe", ["--recipe tuned"]),
        pytest.param(
            "simple_spread --env-kwargs continuous_actions=true max_cycles=6", ["--recipe tuned"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_batched_partner_acts_as_its_own_player_does_alone(run, monkeypatch, env, networks):
    for seed, flags in enumerate(networks * 2):
        randomise_actors(run(f"--env-id {env} {flags} --num-envs 1 --num-steps 16 --total-timesteps 16"), seed)
    monkeypatch.setattr(partners_players, "gumbel", lambda shape, generator: torch.zeros(shape))
    args = ram.parse_args(make_argv(f"--env-id {env} --partners runs"))
    runs = [read_member(member, Path(member["run"])) for member in args.partner_pool["members"]]
    with closing(partners.PartnerEnvs(make_games(args.game_spec()), args)) as envs:
        seats = envs.seats(envs.reset([1, 2, 3, 4]))
        assert [type(each) for each in envs.players.partners] == [partners_players.BatchedPartners] * len(networks)
        # Each reference `Player` has one member's own actor, and sees every step of every environment.
        members = [Loader().load_agents(saved_run, seats, envs.latest_step) for saved_run in runs]
        references = [
            [ram.Player(actor, each.args, seat, 4) for actor, seat in zip(each.actors, each.seats)] for each in members
        ]
        compared = Counter()
        for _ in range(60):
            step, members = envs.latest_step, envs.member_indices.tolist()
            views, noise = envs.envs.views(step), [torch.zeros(4, *seat.logits_shape) for seat in seats]
            expected = [
                torch.stack([p.act(*inputs).action for p, *inputs in zip(each, views, noise)], 1) for each in references
            ]
            envs.step(expected[0])
            for env_index, agent_index in (step.present & ~envs.is_learner).nonzero().tolist():
                action = expected[members[env_index]][env_index, agent_index]
                assert torch.equal(envs.last_actions[env_index, agent_index], action)
                compared[members[env_index], torch.equal(action, expected[0][env_index, agent_index])] += 1
    assert len({member for member, _ in compared}) > len(networks) and not all(is_equal for _, is_equal in compared)


def test_a_mixed_pool_resumes_exactly_after_a_move_and_not_after_a_change(run, capsys):
    for seed in range(2):
        randomise_actors(run(TOY), seed)
    assert train("runs/counting", TOY, 1, load_script(write_edited_copy("counting.py", *COUNTING_PLAYER))) == 0
    train_baseline("runs/baseline", mappo, f"{TOY} --algorithm rmappo --bptt-steps 5")
    flags = f"{TOY} --trust-scripts --partners"
    assert train("whole", f"{flags} runs", 3) == 0
    train_until(1, "resumed", f"{flags} runs", 3)
    Path("runs").rename("moved")
    shutil.copytree("moved", "changed")
    randomise_actors(shutil.copytree(run(TOY), Path("changed/0"), dirs_exist_ok=True), seed=2)
    capsys.readouterr()
    assert train("resumed", f"{flags} changed", 3) == 1
    assert "1 of its 4 members are missing or have other weights" in read_error_line(capsys)
    assert train("resumed", f"{flags} moved", 3) == 0
    config = read_config(Path("resumed"))
    assert is_same_run(Path("whole"), Path("resumed")) and not config["inexact_resumes"]
    assert all(Path(member["run"]).parent.name == "moved" for member in config["partners"]["members"])


def test_a_partners_script_is_executed_only_if_it_is_named_or_trusted(run, capsys):
    assert train("runs/counting", TOY, 1, load_script(write_edited_copy("counting.py", *COUNTING_PLAYER))) == 0
    Path("executed").unlink()
    flags = f"{TOY} --partners runs --train-agents a"
    capsys.readouterr()
    assert train("trained", flags, 1) == 1
    line = read_error_line(capsys)
    assert "--partner-scripts PATH" in line and "--trust-scripts" in line
    assert not Path("executed").exists() and not Path("trained").exists()
    assert train("trained", f"{flags} --partner-scripts counting.py", 1) == 0
    assert pd.read_csv("trained/episodes.csv").score_b[:12:4].tolist() == [
        1 + 2 + 0 + 1 + 2,
        0 + 1 + 2 + 0 + 1,
        2 + 0 + 1 + 2 + 0,
    ]


def test_a_copy_of_an_earlier_releases_script_trains_with_partners(constant_pool):
    script = load_script(Path(shutil.copy(ROOT / "tests/data/release_0_5_1/scripts/ppo_decentralised_ram.txt", "old.py")))
    assert train("trained", f"{TOY} --partners runs/2 --train-agents a", 1, script) == 0
    assert set(pd.read_csv("trained/episodes.csv").score_b) == {10}


def test_a_pool_has_each_checkpoint_and_snapshot_once_and_a_name_without_paths(run):
    run(f"{TOY} --snapshots 2 --seed 0", updates=2), run(f"{TOY} --snapshots 2 --seed 1", updates=2)
    shutil.copytree("runs", "copy")

    def get_name(flags):
        return describe_run(f"{TOY} {flags}")["settings"]["partners"]

    members = describe_run(f"{TOY} --partners runs copy")["partners"]["members"]
    assert sorted((each["seed"], each["timesteps"]) for each in members) == [(0, 128), (0, 256), (1, 128), (1, 256)]
    assert len({each["identity"] for each in members}) == 2
    assert get_name("--partners runs") == get_name("--partners copy/1 runs/0") != get_name("--partners runs/0")
    assert get_name("--partners runs/0") != get_name("--partners runs/1")
    assert get_name("--partners runs/{seed} --seed 0") == get_name("--partners runs/{seed} --seed 1")
    assert get_name("--partners runs/0/checkpoint.pt") == get_name("--partners runs/0/snapshots/256.pt")
    assert get_name("--partners runs/0/snapshots/128.pt").startswith("pool1-")
    assert get_name("--partners runs --run-dir runs/1") == get_name("--partners runs/0"), "a run is not its own partner"


def test_a_run_plays_only_the_agents_that_it_trained(constant_pool, capsys):
    assert train("trained/a", f"{TOY} --partners runs/0 runs/1 --train-agents a", 1) == 0
    assert train("trained/b", f"{TOY} --partners trained/a runs/2 --train-agents b", 1) == 0
    matches = evaluate("trained runs/2 --cross-play --no-random --episodes 1")["matches"]
    assert [match["seats"] for match in matches] == [[2, 2], [0, 1], [0, 2], [2, 1]]
    matches = evaluate("trained/a --episodes 1")["matches"]
    assert sorted((match["seats"][0], match["scores"]["b"]["mean"]) for match in matches) == [(0, 0), (0, 5)]

    policy = load_policy("trained/b")
    assert policy.agents == list(policy.act({"b": np.zeros(3)})) == ["b"]
    with pytest.raises(Stop, match="'a' is not an agent of this run"):
        policy.act({"a": np.zeros(3)})
    assert len(describe_run(f"{TOY} --partners trained --train-agents a")["partners"]["members"]) == 1
    with pytest.raises(Stop, match="no run in --partners trained b"):
        describe_run(f"{TOY} --partners trained/a")

    Path("runs").rename("moved")
    capsys.readouterr()
    assert evaluate_main(["trained/a"]) == 1 and "if its pool has moved" in read_error_line(capsys)
    assert len(evaluate("trained/a moved --episodes 1")["matches"]) == 3 + 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train-agents a", "--train-agents needs --partners"),
        ("--partners nowhere", "--partners: nowhere holds no run"),
        ("--partners runs/0/config.json", "holds no run"),
        ("--partners runs/0 --train-agents c", "'c' is not an agent of toy_envs; choose from a, b"),
        ("--partners runs/0 --env-kwargs length=3", "runs/0 has env_kwargs {}, and this run has {'length': 3}"),
        ("--partners runs/0 --num-envs 1", "--num-envs must be at least 2"),
        ("--partners runs/0 --partner-scripts nowhere.py", "--partner-scripts nowhere.py is not a file"),
        ("--partners runs", "runs/1 is interrupted"),
        ("--partners runs/0 runs/2", "a pool may have 1 checkpoints"),
    ],
)
def test_bad_input_gets_one_line_and_no_directory(constant_pool, capsys, monkeypatch, flags, message):
    monkeypatch.setattr(partners_pool, "MAX_POOL_SIZE", 1)
    edit_config(Path("runs/1"), status="interrupted")
    assert train("trained", f"{TOY} {flags}") == 1
    assert message in read_error_line(capsys) and not Path("trained").exists()


def test_a_baseline_refuses_partners(constant_pool, capsys):
    assert mappo.main(f"{TOY} --algorithm mappo --partners runs".split()) == 1
    assert "--partners is for the PPO scripts" in read_error_line(capsys)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("env", "script"),
    [
        ("cooperative_pong --encoder-size 8 --env-kwargs max_cycles=12", pixel),
        ("envpool:JaxMARL/overcooked/cramped_room --env-kwargs max_episode_steps=12", ram),
        ("envpool:PettingZoo/Classic/Hanabi-v5", ram),
        ("lever", ram),
    ],
)
def test_other_kinds_of_environment_resume_exactly_with_partners(run, env, script):
    if env.startswith("envpool"):
        pytest.importorskip("envpool")
    flags = f"--env-id {env} --num-envs 2 --num-steps 8 --total-timesteps 48"
    run(f"{flags} --snapshots 2", script)
    assert train("whole", f"{flags} --partners runs", script=script) == 0
    train_until(1, "resumed", f"{flags} --partners runs", script=script)
    assert train("resumed", f"{flags} --partners runs", script=script) == 0
    assert is_same_run(Path("whole"), Path("resumed")) and len(pd.read_csv("whole/episodes.csv"))
