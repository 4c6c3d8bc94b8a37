"""The hash of a user's own environment changes with the code that it imports, and with nothing else."""

import importlib
import sys

import gymnasium
import pytest

from decentralised_ppo.games.provenance import compute_env_hash, list_env_distributions

FILES = {
    "arena/__init__.py": "import gymnasium\ngymnasium.register('Arena-v0', entry_point='arena.solo:Solo')\n",
    "arena/env.py": "import arena_maps\nfrom . import rules\ndef parallel_env():\n    from .parts.late import x\n"
    "    import vendored, lbforaging\nif __name__ == '__main__':\n    import arena.plots\n",
    "arena/rules.py": "from arena.env import parallel_env\nPAY = 1\n",
    "arena/parts/late.py": "x = 1\n",
    "arena/solo.py": "import importlib\nclass Solo:\n    level = importlib.import_module('arena.levels')\n",
    "arena/levels/__init__.py": "import importlib\nload = lambda name: importlib.import_module(f'arena.levels.{name}')\n",
    "arena/levels/easy.py": "SIZE = 1\n",
    "arena/plots.py": "COLOUR = 1\n",
    "arena_maps.py": "WIDTH = 1\n",
    "vendored.py": "VERSION = 1\n",
    "vendored-1.0.dist-info/METADATA": "Name: vendored\nVersion: 1.0\n",
    "vendored-1.0.dist-info/RECORD": "vendored.py,,\n",
}


def write_project(directory):
    for name, text in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_project(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    yield tmp_path / "project"
    sys.modules.pop("arena", None)
    gymnasium.registry.pop("Arena-v0", None)


def find_hashed_files(directory, env_id, addition="EDITED = 1\n"):
    original_hash, found = compute_env_hash(env_id), set()
    for name in (name for name in FILES if name.endswith(".py")):
        (directory / name).write_text(FILES[name] + addition)
        found |= {name} if compute_env_hash(env_id) != original_hash else set()
        (directory / name).write_text(FILES[name])
    return found


@pytest.mark.slow
def test_the_hash_covers_what_the_env_imports(project):
    expected = {"arena/__init__.py", "arena/env.py", "arena/rules.py", "arena/parts/late.py", "arena_maps.py"}
    assert find_hashed_files(project, "arena.env") == expected
    assert not find_hashed_files(project, "arena.env", "\n# A comment.\n'''And a docstring.'''\n")
    assert {"gymnasium", "lbforaging", "vendored"} == set(list_env_distributions("arena.env"))


def test_the_hash_follows_a_gymnasium_id_and_a_module_chosen_at_run_time(project):
    expected = {"arena/__init__.py", "arena/solo.py", "arena/levels/__init__.py", "arena/levels/easy.py"}
    assert find_hashed_files(project, "arena:Arena-v0") == expected


def test_an_editable_install_has_the_hash_of_its_source_at_any_path(project, tmp_path, monkeypatch):
    expected = compute_env_hash("arena.env")
    write_project(checkout := tmp_path / "checkout")

    class EditableFinder:  # as setuptools installs one
        @staticmethod
        def find_spec(name, path=None, target=None):
            return importlib.machinery.PathFinder.find_spec(name, [str(checkout)])

    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != str(project)])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder])
    assert compute_env_hash("arena.env") == expected and "arena/rules.py" in find_hashed_files(checkout, "arena.env")


@pytest.mark.parametrize(
    ("env_id", "distributions"), [("simple_tag", []), ("pursuit", ["pettingzoo"]), ("rware:rware-tiny-2ag-v2", ["rware"])]
)
@pytest.mark.slow
def test_a_library_env_has_a_version_and_no_hash(env_id, distributions):
    assert compute_env_hash(env_id) is None and list_env_distributions(env_id) == distributions
