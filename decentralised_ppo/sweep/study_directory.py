"""What a study's directory already holds: its runs' configs, and its study.json."""

import json
from contextlib import suppress
from pathlib import Path

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.atomic_write import write_atomic
from decentralised_ppo.storage.migrations import migrate_study
from decentralised_ppo.storage.run_config import FORMAT, RunConfig, read_config, read_json, wrap_parse_errors


class StudyDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.record_path = path, path / "study.json"
        self.configs: dict[Path, RunConfig] = {}  # by run directory
        for config_path in sorted(path.glob("*/*/seed_*/config.json")):
            with suppress(Stop):  # the run itself reports a damaged config
                self.configs[config_path.parent] = read_config(config_path.parent)
        with wrap_parse_errors(self.record_path):
            stored_record = read_json(self.record_path) if self.record_path.exists() else None
            self.record = migrate_study(stored_record, path, self.configs.values())

    def save_record(self) -> None:
        if not self.record_path.exists():
            write_atomic(self.record_path, json.dumps({"format": FORMAT, **self.record}).encode())
