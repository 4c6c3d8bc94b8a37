"""Reading a run's config.json, for every command. Nothing here imports torch."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.code_hash import get_code_name
from decentralised_ppo.storage.method_labels import format_method_label
from decentralised_ppo.storage.migrations import migrate_config, migrate_evaluation

FORMAT = 1
STATUSES = ("finished", "stopped", "failed", "running", "interrupted")


class RunConfig(TypedDict):
    """The contents of config.json, as docs/run-folder.md describes them."""

    format: int
    status: str
    script: str
    script_name: str
    agents: list[str]
    action_shape: list[int]
    settings: dict[str, Any]
    options: dict[str, Any]
    init_from: dict[str, Any] | None
    script_hashes: list[str]
    code: list[str]
    game_hashes: list[str]
    earlier_starts: list[dict[str, Any]]
    stopped_at: int | None
    partners: NotRequired[Any]  # a `policies.pool.Pool`, or None
    id: NotRequired[str]
    error: NotRequired[str | None]
    git_commit: NotRequired[str | None]
    device: NotRequired[str]
    precision: NotRequired[str]
    gru: NotRequired[str | None]
    versions: NotRequired[dict[str, str]]
    inexact_resumes: NotRequired[list[dict[str, Any]]]


@contextmanager
def wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert an error in reading or parsing `path` to a one-line `Stop` that names it."""
    try:
        yield
    except OSError as error:
        raise Stop(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        raise Stop(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except KeyError as error:
        raise Stop(f"{path}: the key {error} is missing") from error
    except json.JSONDecodeError as error:
        raise Stop(f"{path}: not valid JSON: {error}") from error
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise Stop(f"{path}: {' '.join(str(error).split())}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that the package wrote, and check its `format`."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError("expected a JSON object")
    if content["format"] != FORMAT:
        raise ValueError(f"format {content['format']!r} is unknown; this version reads format {FORMAT}")
    return migrate_evaluation(content) if content.get("kind") == "evaluation" else content


def get_typed_value(source: Mapping[str, Any], key: str, expected_type: type) -> Any:
    """Return `source[key]`, or raise `ValueError` if it is not of `expected_type`."""
    if not isinstance(source[key], expected_type):
        raise ValueError(f"{key} should be of type {expected_type.__name__}, not {source[key]!r}")
    return source[key]


def _validate_config(config: dict[str, Any]) -> None:
    if config["status"] not in STATUSES:
        raise ValueError(f"status {config['status']!r} is none of {', '.join(STATUSES)}")
    agents, settings = get_typed_value(config, "agents", list), get_typed_value(config, "settings", dict)
    if not agents or len({agent for agent in agents if isinstance(agent, str)}) != len(agents):
        raise ValueError(f"agents should be a list of different names, not {agents!r}")
    for key in ("regulariser", "xi", "kappa"):
        if settings.get(key) is not None and len(get_typed_value(settings, key, list)) != len(agents):
            raise ValueError(f"{key} should have one entry for each of the {len(agents)} agents")
    get_typed_value(config, "script", str)
    get_typed_value(settings, "env_id", str)
    get_typed_value(settings, "seed", int)
    for source, key, expected_type in (
        (settings, "env_kwargs", dict),
        (settings, "num_envs", int),
        (config, "options", dict),
        (config, "init_from", dict),
        (config, "code", list),
        (config, "game_hashes", list),
        (config, "earlier_starts", list),
        (config, "stopped_at", int),
    ):
        if source.get(key) is not None:
            get_typed_value(source, key, expected_type)
    format_method_label(settings)  # raises here, with the file's name, if ξ or κ is not a number


def read_config(run_directory: Path) -> RunConfig:
    """Read a run's config.json, validate it, and migrate it to the current format."""
    path = run_directory / "config.json"
    with wrap_parse_errors(path):
        config = read_json(path)
        _validate_config(config)
        config = migrate_config(config)
        config["code"] = list(dict.fromkeys(get_code_name(str(code_hash)) for code_hash in config["code"]))
        return cast(RunConfig, config)
