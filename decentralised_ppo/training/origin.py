"""The run that --init-from names."""

import hashlib
import json
from pathlib import Path
from typing import Any

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.migrations import get_hashed_settings
from decentralised_ppo.storage.run_config import RunConfig, read_config
from decentralised_ppo.storage.run_directory import read_checkpoint


def find_origin(path: str, saved_config: RunConfig | None) -> dict[str, Any]:
    """Return `init_from` for config.json. A resumed run keeps its own, since the origin may have changed or been deleted."""
    if saved_config and saved_config["init_from"] and saved_config["options"].get("init_from") == path:
        return saved_config["init_from"]
    try:
        config, checkpoint = read_config(Path(path)), read_checkpoint(Path(path))
    except Stop as stop:
        raise Stop(f"--init-from needs a run directory with a checkpoint: {stop}") from stop
    settings = config["settings"]
    timesteps = checkpoint["update"] * settings["num_envs"] * settings["num_steps"]
    if not timesteps:
        raise Stop(f"--init-from {path} has saved no training yet")
    # The name omits the seed, so that runs whose origins differ only in their seeds are grouped together.
    shared = {name: value for name, value in get_hashed_settings(settings).items() if name != "seed"}
    digest = hashlib.sha256(json.dumps([config["code"], shared, timesteps], sort_keys=True).encode()).hexdigest()[:8]
    run = str(Path(path).resolve())
    return {"name": f"{settings['env_id']}-{digest}", "run": run, "id": config.get("id"), "timesteps": timesteps}
