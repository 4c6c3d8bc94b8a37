import dataclasses
import json
import math
import re
import shutil
from typing import Annotated

import pytest
import torch
import tyro
from training_support import ROOT, pixel, ram, read_error_line, train

from decentralised_ppo.baselines import mappo
from decentralised_ppo.command_line import read_flags
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.training import Hardware, RunArgs, Stop
from decentralised_ppo.training.flags import describe_flags


def parse_flags(flags, script=ram):
    return script.parse_args(flags.split())


@pytest.mark.parametrize(
    ("env_id", "timesteps", "skip", "clipped"),
    [
        ("simple_spread", 25e6, 1, True),
        ("simple_spread_v2", 25e6, 1, True),
        ("space_invaders", 40e6, 4, True),
        ("cooperative_pong", 32e6, 1, False),
        ("pong", 40e6, 4, False),
        ("boxing", 60e6, 4, False),
    ],
)
def test_defaults_are_the_dissertations(env_id, timesteps, skip, clipped):
    args = parse_flags(f"--env-id {env_id}")
    assert (args.total_timesteps, args.frame_skip, args.clip_rewards, args.frame_stack) == (timesteps, skip, clipped, 4)
    assert (args.regulariser, args.xi, args.kappa, args.base_zeta) == (("reco_neg",), (-0.001,), (20,), -0.17)
    assert (args.learning_rate, args.batch_size, args.gamma, args.gae_lambda) == (2.5e-4, 4096, 0.99, 0.95)
    assert (args.num_minibatches, args.update_epochs, args.clip_coef, args.ent_coef, args.vf_coef) == (4, 4, 0.1, 0.01, 0.5)


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--total-timesteps 25e6", "total_timesteps", 25_000_000),
        ("--total_timesteps=25_000_000", "total_timesteps", 25_000_000),
        ("--regulariser RECO(neg) ade-neg", "regulariser", ("reco_neg", "ade_neg")),
        ("--regularizer Shannon", "regulariser", ("shannon",)),
        ("--env-id pong_v3", "env_id", "pong"),
        ("--env-id simple_spread_v4", "env_id", "simple_spread"),
        ("--xi -1e-2", "xi", (-0.01,)),
        ("--regulariser shannon reco base --xi 0.2", "xi", (-0.2, 0.2, 0)),
        ("--regulariser shannon reco_neg --xi -0.2 -0.1 --kappa inf 20", "kappa", (math.inf, 20)),
        ("--regulariser ade_neg ade", "kappa", (2, math.inf)),
        (
            "--env-kwargs N=3 a=False b=true c=rgb_array d=(1,2)",
            "env_kwargs",
            {"N": 3, "a": 0, "b": 1, "c": "rgb_array", "d": [1, 2]},
        ),
        ('--env-kwargs {"N": 3, "a": "b=c"}', "env_kwargs", {"N": 3, "a": "b=c"}),
    ],
)
def test_what_people_type_is_understood(flags, name, value):
    assert getattr(parse_flags(flags), name) == value


@pytest.mark.parametrize(
    ("flags", "recipe", "clipped"),
    [
        ("--env-kwargs N=2 max_cycles=50", "source", True),
        ("--frame-skip 2", "source", False),
        ("--env-kwargs N=10", "tuned", False),
        ("--env-kwargs N=3 --recipe source", "source", False),
        ("--env-kwargs N=3 --clip-rewards True", "tuned", True),
        ("--env-id simple_spread_v2 --recipe tuned", "tuned", False),
        ("--env-id wizard_of_wor", "source", True),
        ("--env-id simple_tag", "tuned", False),
        ("--env-id toy_envs", "tuned", False),
    ],
)
def test_each_env_gets_its_recipe_and_its_clipping(flags, recipe, clipped):
    args = parse_flags(flags)
    assert (args.recipe, args.clip_rewards) == (recipe, clipped)
    assert (args.regulariser, args.norm_obs) == ((("base",), True) if recipe == "tuned" else (("reco_neg",), False))


def test_each_default_of_a_recipe_is_a_flag():
    args = parse_flags("--env-id toy_envs --gamma 0.99 --no-norm-obs --regulariser shannon")
    assert (args.gamma, args.norm_obs, args.regulariser, args.norm_values) == (0.99, False, ("shannon",), True)


def test_default_run_directories_never_collide_or_escape():
    first, second = (parse_flags("--exp-name ../a --env-id toy_envs:Toy").run_dir for _ in range(2))
    assert first != second and re.fullmatch(r"runs/toy_envs_Toy__\.\._a__1__[\d-]+", first)


BAD = [
    ("--env-id simple_spraed", "--env-id.*try simple_spread"),
    ("--env-id pong_v9", "--env-id.*try pong"),
    ("--env-id no.such.module", "--env-id.*No module named 'no'"),
    ("--env-id toy_envs:nothing", "--env-id.*has no nothing"),
    ("--env-id simple_tag --env-kwargs colour=red", "--env-kwargs.*colour"),
    ("--env-id simple_spread_v2 --env-kwargs N=3", "takes no --env-kwargs"),
    ("--env-kwargs [1,2]", "--env-kwargs.*NAME=VALUE"),
    ("--env-kwargs a=NaN", "--env-kwargs"),
    ("--regulariser tsallis", "--regulariser.*reco_neg"),
    ("--regulariser reco --xi -0.1", "--xi.*reco_neg"),
    ("--regulariser ade_neg --xi -0.1", "--xi.*use ade$"),
    ("--xi nan", "--xi.*finite"),
    ("--learning-rate nan", "--learning-rate.*above 0"),
    ("--gamma 1.5", "--gamma.*0 to 1"),
    ("--kappa 0", "--kappa.*above 0"),
    ("--kappa -2", "--kappa.*above 0"),
    ("--kappa nan", "--kappa.*above 0"),
    ("--seed -1", "--seed.*whole number"),
    ("--num-envs 2.5", "--num-envs.*whole number"),
    ("--total-timesteps inf", "--total-timesteps.*whole number"),
    ("--xi 0.1 0.2 0.3", "--xi has 3.*2 agents"),
    ("--regulariser base ade --kappa 1 2 3", "--regulariser has 2, --kappa has 3"),
    ("--bptt-steps 5", "--bptt-steps 5 must divide --num-steps 32"),
    ("--num-minibatches 3", "--num-minibatches 3 must divide"),
    ("--total-timesteps 100", "--total-timesteps must be at least"),
    ("--num-envs 4096 --num-steps 512", "--num-envs × --num-steps.*1,048,576"),
    ("--env-id pong --rom-path /no/such/directory", "no ROM for pong.*--rom-path"),
    ("--lerning-rate 1", "--lerning-rate"),
    ("--precision half", "--precision.*bfloat16"),
    ("--stop-at 100", "--stop-at must be at least"),
    ("--snapshots 3", "--snapshots 3 is more than the run's 2 updates"),
    ("--init-from /no/such/run", "--init-from needs a run (folder|directory)"),
    ("--recipe best", "--recipe.*tuned"),
    ("--env-id cooperative_pong", "gives images.*ppo_decentralised_pixel.py"),
    ("--env-id pong --env-kwargs obs_type=rgb_image", "gives images.*ppo_decentralised_pixel.py"),
]
BAD_FOR_PIXELS = [
    ("--env-id simple_spread", "gives vectors.*ppo_decentralised_ram.py"),
    ("--env-id simple_tag", "gives vectors.*ppo_decentralised_ram.py"),
    ("--env-id toy_envs:Screen --env-kwargs blank=true", "blank frames.*render_mode"),
    ("--env-id pettingzoo.butterfly.cooperative_pong.cooperative_pong --env-kwargs render_ratio=8", "blank frames"),
    ("--env-kwargs colour=red", "--env-kwargs.*colour"),
    ("--num-envs 16 --num-steps 16384 --total-timesteps 1e6", r"13\.8 GiB.*limit is 8.*--num-steps"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("script", "flags", "message"), [(ram, *x) for x in BAD] + [(pixel, *x) for x in BAD_FOR_PIXELS])
def test_bad_input_gets_one_line_and_no_run_directory(script, flags, message, tmp_path, capsys):
    assert train(tmp_path / "run", flags, script=script) == 1
    assert re.search(message, read_error_line(capsys))
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("flag", ["--cuda", "--cuda-graphs"])
def test_asking_for_a_missing_gpu_is_an_error(flag):
    with pytest.raises(Stop, match="need a working GPU"):
        parse_flags(flag)
    assert Hardware(parse_flags("")).name == "cpu"


def test_a_cpu_without_bfloat16_gets_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert Hardware(parse_flags("--no-cuda")).dtype == torch.float32


@pytest.mark.parametrize(
    ("script", "env_id"), [(ram, "simple_spread"), (pixel, "cooperative_pong"), (mappo, "lee_simple_reference")]
)
def test_print_config_prints_json_and_trains_nothing(script, env_id, tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_info:
        script.main(["--print-config", "--gamma", "0.5", "--run-dir", str(tmp_path / "run")])
    printed = json.loads(capsys.readouterr().out)
    assert exit_info.value.code == 0 and not list(tmp_path.iterdir())
    assert (printed["settings"]["env_id"], printed["settings"]["gamma"]) == (env_id, 0.5)
    assert printed["options"]["run_dir"] == str(tmp_path / "run")


@pytest.mark.parametrize("name", ["ppo_decentralised_ram", "mappo"])
def test_a_script_of_release_0_5_1_has_print_config(name, tmp_path, capsys):
    path = shutil.copy(ROOT / f"tests/data/release_0_5_1/scripts/{name}.txt", tmp_path / f"{name}.py")
    with pytest.raises(SystemExit):
        load_script(path, interface=()).main(["--print-config", "--seed", "7"])
    assert json.loads(capsys.readouterr().out)["settings"]["seed"] == 7


@pytest.mark.slow
def test_print_config_prints_what_the_run_stores(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, "--regulariser base reco --print-config", updates=1)
    printed = json.loads(capsys.readouterr().out)
    assert train(tmp_path, "--regulariser base reco", updates=1) == 0
    stored = json.loads((tmp_path / "config.json").read_text())
    assert all(printed[key] == stored[key] for key in ("script", "settings", "options", "init_from"))


def test_print_config_validates_the_flags(tmp_path, capsys):
    assert train(tmp_path, "--bptt-steps 5 --print-config") == 1 and "--bptt-steps" in read_error_line(capsys)


def test_the_switches_are_the_flags_that_tyro_turns_off_with_no():
    @dataclasses.dataclass
    class Args(RunArgs):
        switch: bool = True
        optional: bool | None = True
        unconverted: tyro.conf.FlagConversionOff[bool] = True
        annotated: Annotated[bool, tyro.conf.arg(help="a switch")] = True

    switches = describe_flags(Args())["switches"]
    for name in ("switch", "optional", "unconverted", "annotated"):
        argv = [f"--no-{name}"] if name in switches else [f"--{name}", "False"]
        assert getattr(read_flags(Args, argv), name) is False


def test_every_flag_is_documented():
    page = (ROOT / "docs/flags.md").read_text()
    flags = [
        field.name.replace("_", "-") for field in dataclasses.fields(ram.Args) if field.name not in ("origin", "partner_pool")
    ]
    assert not [flag for flag in flags if not re.search(f"`--(no-)?{flag}`", page)]
