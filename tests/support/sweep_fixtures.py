"""The fixtures of the tests of sweeps, which load this as a plugin."""

import shlex
from pathlib import Path

import pytest
from training_support import SMALL, ram

from decentralised_ppo.sweep import cli


@pytest.fixture
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dry_run(capsys):
    """Return a function that makes a dry run and parses each run's flags. Its attributes keep the last call's output."""

    def run(flags, *more, small=SMALL, parse=ram.parse_args):
        launcher_flags, _, extra = flags.partition(" -- ")
        capsys.readouterr()
        status = cli.main([*launcher_flags.split(), *map(str, more), "--dry-run", "--", *small.split(), *extra.split()])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        run.stderr, run.commands = printed.err, [shlex.split(line) for line in printed.out.splitlines()]
        run.run_directories = [Path(command[-1]) for command in run.commands]
        return [parse(command[command.index("--env-id") :]) for command in run.commands]

    return run


@pytest.fixture
def plan_runs(monkeypatch):
    """Return a function that runs a sweep up to the start of training, and returns its runs."""

    def run(flags, small=SMALL):
        planned = []
        with monkeypatch.context() as patch:
            patch.setattr(cli, "run_locally", lambda runs, *_, **__: planned.extend(runs) or 0)
            launcher_flags, _, extra = flags.partition(" -- ")
            assert cli.main([*launcher_flags.split(), "--", *small.split(), *extra.split()]) == 0
        return planned

    return run
