"""All knowledge of what earlier releases stored. No other module asks which release wrote a file.

Each `_migrate_*_to_RELEASE` function turns the previous release's data into that release's, in memory. Files do not
record their release, so each function returns newer data unchanged. Release 0.5 changed no format.
"""

import hashlib
import json
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.code_hash import compute_tree_hash, get_code_name, is_stock
from decentralised_ppo.storage.script_sources import PACKAGE, list_helper_sources, list_imported_names, read_script_sources

Json = dict[str, Any]

# ------------------------------------------------------ Run configs ------------------------------------------------------

# The settings that each release added, with the values that earlier runs were trained with.
COMMON_SETTINGS_0_3: Json = {"init_from": None, "adapter_rules": 1}
PPO_SETTINGS_0_3 = {"recipe": "source", "separate_clips": False, "norm_obs": False, "norm_values": False, "encoder_size": 0}
PPO_SETTINGS_0_4 = {"xi_schedule": "constant", "xi_phases": 10, "reading": 1, "bound_omega": True}
COMA_SETTINGS_0_4 = {"norm_messages": False}
COMMON_SETTINGS_0_7: Json = {"action_bins": 11, "shaping_timesteps": 0, "composite_spaces": None}
COMMON_SETTINGS_0_7 |= {"partners": None, "train_agents": None}
BASELINE_SETTINGS_0_7 = {"global_state": False}
PPO_SETTINGS_0_7 = {"anneal_ent_coef": False, "recurrent": True, "recurrent_critic": True}
PPO_SETTINGS_0_8 = {"recipe_version": 1, "critic_context": False, "layer_norm": False}
LATER_SETTINGS = COMMON_SETTINGS_0_3 | PPO_SETTINGS_0_3 | PPO_SETTINGS_0_4 | COMA_SETTINGS_0_4
LATER_SETTINGS |= COMMON_SETTINGS_0_7 | PPO_SETTINGS_0_7 | BASELINE_SETTINGS_0_7 | PPO_SETTINGS_0_8
CHANGED_DEFAULTS = ("reading", "norm_messages")  # by release 0.4; a run or a study keeps the values that it began with
ENV_PREFIX_0_5, ENV_PREFIX_0_6 = "scripts.baselines.games:", "lee_"
RENAMED_ENVS = ("pong", "space_invaders", "simple_reference", "simple_tag")

# The RAM script's earlier `TUNED`, by `recipe_version`. Version 1 is that of releases 0.3 to 0.7.
EARLIER_RECIPES: dict[int, Json] = {
    1: {
        "regulariser": ("base",),
        "clip_rewards": False,
        "frame_stack": 1,
        "num_steps": 64,
        "bptt_steps": 16,
        "learning_rate": 2e-3,
        "gamma": 0.95,
        "clip_coef": 0.2,
        "encoder_size": 64,
        "actor_size": 64,
        "critic_size": 64,
        "norm_obs": True,
        "norm_values": True,
        "separate_clips": True,
    }
}
RECIPE_VERSION = max(EARLIER_RECIPES) + 1


def _add_missing(values: Json, defaults: Mapping[str, Any]) -> Json:
    return values | {name: value for name, value in defaults.items() if name not in values}


def _replace_env_prefix(value: Any, old_prefix: str, new_prefix: str) -> Any:
    """Rename one of `RENAMED_ENVS`, as an `env_id` or in an `init_from` name, which is ENV_ID-HASH."""
    if isinstance(value, str) and value.partition("-")[0] in [old_prefix + name for name in RENAMED_ENVS]:
        return new_prefix + value.removeprefix(old_prefix)
    return value


def _rename_envs(values: Json, old_prefix: str, new_prefix: str, keys: Iterable[str] = ("env_id", "init_from")) -> Json:
    return values | {key: _replace_env_prefix(values[key], old_prefix, new_prefix) for key in keys if key in values}


def _migrate_config_to_0_3(config: Json) -> Json:
    settings = config["settings"]
    settings = _add_missing(settings, COMMON_SETTINGS_0_3 | (PPO_SETTINGS_0_3 if settings.get("regulariser") else {}))
    script_hashes = list(map(str, config.get("script_hashes") or []))
    return config | {
        "settings": settings,
        "options": config.get("options") or {},
        "init_from": config.get("init_from"),
        "script_hashes": script_hashes,
        "script_name": str(config.get("script_name") or f"{config.get('script')}.py"),
        "code": config.get("code") or script_hashes,  # release 0.2 identified code by the hash of the script's bytes
        "game_hashes": config.get("game_hashes") or [],
        "earlier_starts": config.get("earlier_starts") or [],
        "stopped_at": config.get("stopped_at"),
    }


def _migrate_config_to_0_4(config: Json) -> Json:
    settings = config["settings"]
    added = PPO_SETTINGS_0_4 if settings.get("regulariser") else {}
    added = added | (COMA_SETTINGS_0_4 if settings.get("algorithm") in ("COMA", "CommNet") else {})
    return config | {"settings": _add_missing(settings, added)}


def _migrate_config_to_0_6(config: Json) -> Json:
    origin = config["init_from"] and _rename_envs(config["init_from"], ENV_PREFIX_0_5, ENV_PREFIX_0_6, ["name"])
    return config | {"settings": _rename_envs(config["settings"], ENV_PREFIX_0_5, ENV_PREFIX_0_6), "init_from": origin}


def _migrate_config_to_0_7(config: Json) -> Json:
    added = COMMON_SETTINGS_0_7 | (PPO_SETTINGS_0_7 if config["settings"].get("regulariser") else {})
    added |= BASELINE_SETTINGS_0_7 if config["settings"].get("algorithm") else {}
    return _add_missing(config, {"action_shape": []}) | {"settings": _add_missing(config["settings"], added)}


def _migrate_config_to_0_8(config: Json) -> Json:
    added = PPO_SETTINGS_0_8 if config["settings"].get("regulariser") else {}
    return config | {"settings": _add_missing(config["settings"], added)}


def migrate_config(config: Json) -> Json:
    """Return the contents of any release's config.json in the current format."""
    for migrate in (_migrate_config_to_0_3, _migrate_config_to_0_4, _migrate_config_to_0_6, _migrate_config_to_0_7):
        config = migrate(config)
    return _migrate_config_to_0_8(config)


def complete_settings(settings: Json) -> Json:
    """Return the `settings` of any release's checkpoint, evaluation file or script in the current format."""
    return migrate_config({"settings": settings})["settings"]


def _migrate_player(player: Json) -> Json:
    """Release 0.2 evaluated only checkpoints, and recorded no code. Release 0.7 added the last two keys."""
    if player["settings"] is None:  # the random policy
        return player
    defaults: Json = {"snapshot": False, "script_name": f"{player['script']}.py", "code": ["stock-1"], "game_hashes": []}
    defaults |= {"identity": None, "training_partners": []}
    missing = {name: value for name, value in defaults.items() if not player.get(name)}
    return player | missing | {"settings": complete_settings(player["settings"])}


def migrate_evaluation(evaluation: Json) -> Json:
    """Return the contents of any release's evaluation file in the current format."""
    players = list(map(_migrate_player, evaluation.get("players", [])))
    env_kwargs = next((player["settings"].get("env_kwargs") for player in players if player["settings"]), None)
    evaluation = _add_missing(evaluation, {"game_hash": None, "env_kwargs": env_kwargs or {}, "env_overrides": {}})
    matches = [_add_missing(match, {"info": {}}) for match in evaluation.get("matches", [])]
    return _rename_envs(evaluation, ENV_PREFIX_0_5, ENV_PREFIX_0_6) | {"players": players, "matches": matches}


def check_env_id(env_id: str) -> None:
    """Raise `Stop` with the new name if `env_id` is spelled as in an earlier release."""
    for old_prefix in (ENV_PREFIX_0_5, f"{PACKAGE}.baselines.games:"):
        if (new_id := _replace_env_prefix(env_id, old_prefix, ENV_PREFIX_0_6)) != env_id:
            raise Stop(f"{env_id} is now named {new_id}; existing runs and studies resume under the new name")


# ------------------------------------------------------ Checkpoints ------------------------------------------------------

# Attributes of the stock scripts that release 0.6 renamed. A copy of an earlier script keeps the old names.
RENAMED_IN_0_6 = {
    "actor_state": "actor_hidden_state",
    "actor_states": "actor_hidden_states",
    "adam": "optimizer",
    "chose": "policy_loss_mask",
    "critic_state": "critic_hidden_state",
    "critic_states": "critic_hidden_states",
    "moments": "obs_normaliser",
    "schedule_memory": "schedule_state",
    "spread": "std",
    "value_moments": "value_normaliser",
}
# Attributes of the stock agents that release 0.2 did not have, by their names in 0.5.1. Its runs never changed them.
ADDED_IN_0_3 = ("value_moments", "unfinished_moves", "xi", "schedule_memory")
# Attributes of the stock agents that release 0.7 added. Each update sets them anew.
ADDED_IN_0_7 = ("ent_coef",)
# Attributes of the stock agents, buffers and encoders that release 0.8 added. Under earlier settings they have no effect.
ADDED_IN_0_8 = ("context", "contexts", "context_normaliser", "norm")


def migrate_keys(state: Mapping[str, Any], expected_keys: Collection[str]) -> Json:
    """Return a `state_dict`, or attributes by name, with the new name of each key for which the script has that."""
    new_keys = {key: ".".join(RENAMED_IN_0_6.get(part, part) for part in key.split(".")) for key in state}
    return {new if new in expected_keys and old not in expected_keys else old: state[old] for old, new in new_keys.items()}


def _deserialise_value(saved: Any) -> Any:
    """Releases up to 0.5.1 stored an array or a deque as a tagged dict."""
    if type(saved) is dict:
        if saved.keys() == {"ndarray"}:
            return saved["ndarray"].numpy()
        if saved.keys() == {"deque", "maxlen"}:
            return deque(_deserialise_value(saved["deque"]), saved["maxlen"])
        return {key: _deserialise_value(item) for key, item in saved.items()}
    return type(saved)(map(_deserialise_value, saved)) if type(saved) in (list, tuple) else saved


def migrate_env_state(state: Any) -> Any:
    """Release 0.2 saved the three arrays of Simple Spread as one, `world`."""
    if isinstance(state, dict) and "world" in state:
        return state | dict(zip(("position", "landmarks", "velocity"), state["world"]))
    return state


def migrate_checkpoint(checkpoint: Json, config: Mapping[str, Any]) -> Json:
    """Return a checkpoint or a snapshot with the keys that the current release reads.

    Releases up to 0.5.1 saved no object graph (`objects`). They saved attributes by name, which become `attributes`.
    """
    is_stock_code = is_stock(config["code"])
    if "logs" not in checkpoint:  # a snapshot
        return checkpoint
    added = ADDED_IN_0_7 + ADDED_IN_0_8 if is_stock_code else ()
    if "objects" in checkpoint:
        keys = [key for name in added for key in (f".{name}", f"[{name!r}]")]  # a submodule is an item of `_modules`
        return checkpoint | {"objects": checkpoint["objects"] | {"unsaved": keys}}
    migrated = {"followed_progress": False, **checkpoint, "objects": None}
    migrated["games"] = migrate_env_state(checkpoint["games"])
    migrated["globals"] = _deserialise_value(checkpoint.get("globals"))
    if "agents" in checkpoint:
        unsaved = (*added, *(ADDED_IN_0_3 if is_stock_code and "team" not in checkpoint else ()))
        migrated["attributes"] = {
            "team": _deserialise_value(checkpoint.get("team", {})),
            "agents": [
                {name: _deserialise_value(agent[name]) for name in agent if name != "probe"} for agent in checkpoint["agents"]
            ],
            "unsaved": [*unsaved, *(RENAMED_IN_0_6.get(name, name) for name in unsaved), "agents", "seats", "act_on_threads"],
            "may_be_created": not is_stock_code,  # an edited script may create an attribute during the run
        }
        for moves in (agent.get("unfinished_moves", {}) for agent in migrated["attributes"]["agents"]):
            # These are keyed by the buffer's attributes, and a name that the buffer lacks is ignored.
            moves |= {RENAMED_IN_0_6[name]: moves[name] for name in moves.keys() & RENAMED_IN_0_6.keys()}
    return migrated


# --------------------------------------------- Hashes and names of directories ---------------------------------------------


def get_hashed_settings(settings: Json) -> Json:
    """Return `settings` as release 0.2 would have stored them, so that every release computes the same hash from them."""
    kept = {name: value for name, value in settings.items() if name not in LATER_SETTINGS or value != LATER_SETTINGS[name]}
    return _rename_envs(kept, ENV_PREFIX_0_6, ENV_PREFIX_0_5)


def get_hash_inputs(script: str, conditions: Json, code: str | None) -> list[Any]:
    """Return the values whose hash ends a conditions directory's name. Release 0.2 hashed a baseline as the RAM script."""
    hashed_script = "ppo_decentralised_ram" if script.startswith("baselines/") else script
    return [hashed_script, get_hashed_settings(conditions), *([code] if code else [])]


def get_former_env_id(env_id: str) -> str:
    """Return the name that `env_id` had before release 0.6, from which a study's default directory was named."""
    return _replace_env_prefix(env_id, ENV_PREFIX_0_6, ENV_PREFIX_0_5)


# --------------------------------------------------------- Studies ---------------------------------------------------------


class StudyRecord(TypedDict):
    """The contents of study.json: how a study is planned for as long as it exists."""

    defaults: Json  # settings that replace the scripts' defaults
    env_defaults: dict[str, Json]  # the same, by `env_id`
    detect_images: bool  # whether `--script auto` chooses the pixel script for images that the RAM script could flatten
    unhashed_code: str | None  # the code name that is left out of directory hashes
    revision: int  # of this record, which has had one since release 0.7
    recipe_version: int  # of the stock scripts' tuned recipe


def _list_standalone_scripts(study_directory: Path) -> list[Path]:
    """Return release 0.2's copies of the training scripts, which lie at the top of a study and import no package."""
    paths = filter(Path.is_file, (study_directory / f"ppo_decentralised_{kind}.py" for kind in ("ram", "pixel")))
    return [path for path in paths if PACKAGE not in list_imported_names(path, path.read_bytes())]


def _get_standalone_code(script: Path) -> str:
    return get_code_name(hashlib.sha256(script.read_bytes()).hexdigest())


def _migrate_study_to_0_3(record: Json | None, study_directory: Path, configs: Iterable[Mapping[str, Any]]) -> Json:
    """Release 0.2 wrote no study.json, and no `gru` key in config.json. A directory with none of its files is a new study."""
    if record is not None:
        return record
    codes = list(map(_get_standalone_code, _list_standalone_scripts(study_directory)))
    codes += [code for config in configs if "gru" not in config for code in config["code"]]
    return {"released": bool(codes), "edited": not is_stock(codes), "before_0_4": bool(codes)}


def _migrate_study_to_0_4(record: Json) -> Json:
    return _add_missing(record, {"before_0_4": True}) if "released" in record else record


def _migrate_study_to_0_6(record: Json) -> Json:
    """`released` means that release 0.2 began the study, and `edited` that its script was not a stock one."""
    if "released" not in record:
        return record
    began_under_0_2 = record["released"]
    defaults = {"adapter_rules": 1, "recipe": "source"} if began_under_0_2 else {}
    return {
        "defaults": defaults | {name: LATER_SETTINGS[name] for name in CHANGED_DEFAULTS if record["before_0_4"]},
        "env_defaults": {"simple_spread": {"clip_rewards": True}} if began_under_0_2 else {},
        "detect_images": not began_under_0_2,
        "unhashed_code": None if record["edited"] else "stock-1",  # release 0.2 hashed no code, even an edited script's
    }


def _migrate_study_to_0_7(record: Json, is_new: bool) -> Json:
    if "revision" in record:
        return record
    return record | {"revision": 1, "defaults": record["defaults"] | ({} if is_new else BASELINE_SETTINGS_0_7)}


def _migrate_study_to_0_8(record: Json, is_new: bool) -> Json:
    return _add_missing(record, {"recipe_version": RECIPE_VERSION if is_new else 1})


def migrate_study(record: Json | None, study_directory: Path, configs: Iterable[Mapping[str, Any]]) -> StudyRecord:
    """Return the current record of a study, given its study.json (None if it has none) and its runs' `configs`."""
    record_0_3 = _migrate_study_to_0_3(record, study_directory, configs)
    is_new = record is None and not record_0_3["released"]
    record = _migrate_study_to_0_7(_migrate_study_to_0_6(_migrate_study_to_0_4(record_0_3)), is_new)
    record = _migrate_study_to_0_8(record, is_new)
    return StudyRecord(
        defaults=dict(record["defaults"]),
        env_defaults=dict(record["env_defaults"]),
        detect_images=record["detect_images"],
        unhashed_code=record["unhashed_code"],
        revision=record["revision"],
        recipe_version=record["recipe_version"],
    )


# ------------------------------------------------ The code that studies kept ------------------------------------------------

# In releases 0.3 to 0.5, a baseline's code hash covered these modules of the package.
SHARED_MODULES_0_5 = ("flags", "games", "networks", "play", "replay", "running", "survey", "team", "waiting")


def list_old_snapshots(study_directory: Path) -> dict[Path, str]:
    """Return each script that an earlier release copied into a study, with its origin. They are read, but never changed."""
    scripts = {path: path.stem for path in _list_standalone_scripts(study_directory)}
    for path in sorted(study_directory.glob("code/[!.]*/origin.json")):
        try:
            origin = json.loads(path.read_bytes())
            scripts[path.with_name(Path(origin).with_suffix(".py").name)] = origin
        except (ValueError, TypeError) as error:
            raise Stop(f"{path}: expected a script's path as a JSON string") from error
    return {script: origin for script, origin in scripts.items() if script.is_file()}


def _get_snapshot_code(script: Path, snapshot_directory: Path, is_baseline: bool) -> str:
    sources = read_script_sources(script)
    shared = [snapshot_directory / PACKAGE / f"baselines/{name}.py" for name in SHARED_MODULES_0_5 if is_baseline]
    shared_sources = [path.read_bytes() for path in shared if path.exists()]
    return get_code_name(compute_tree_hash(sources[Path(script.name)], *shared_sources, *list_helper_sources(sources)))


def _make_unsupported_error(path: Path, description: str) -> Stop:
    advice = "finish its runs with release 0.5.1, or move it out of the study to train the current code in new run directories"
    return Stop(f"{path} is {description}, which this release cannot run; {advice}")


def migrate_snapshot(script: Path, is_baseline: bool) -> str | None:
    """Decide what continues the runs of a `script` from `list_old_snapshots`.

    Return None for stock code, which the current stock code replaces. For an edited script, which runs unchanged with the
    current package, return the code name in its directory hashes. Raise `Stop` for one from before release 0.4.
    """
    is_standalone = script in _list_standalone_scripts(script.parent)
    code = _get_standalone_code(script) if is_standalone else _get_snapshot_code(script, script.parent, is_baseline)
    if is_stock([code]):
        return None
    if is_standalone:
        raise _make_unsupported_error(script, "an edited script of release 0.2")
    if (script.parent / PACKAGE).exists() and not (script.parent / PACKAGE / "training/fusing.py").exists():
        raise _make_unsupported_error(script.parent, "an edited script of release 0.3")
    return code


def check_old_baselines(study_directory: Path, family: str) -> None:
    """Raise `Stop` if an earlier release's copy of the baseline `family` was edited, since stock code would replace it."""
    if (study_directory / "scripts/baselines").exists():  # release 0.2's baselines imported the RAM script
        for script in _list_standalone_scripts(study_directory):
            if script.stem.endswith("_ram"):
                migrate_snapshot(script, is_baseline=False)
    directory = study_directory / "code/baselines"
    script = directory / PACKAGE / f"baselines/{family}.py"
    is_old = (directory / "origin.json").exists() and script.exists()
    if is_old and not is_stock([_get_snapshot_code(script, directory, is_baseline=True)]):
        raise _make_unsupported_error(directory, "an earlier release's package with edited baselines")
