"""A study in TensorBoard: the directory to open, and the columns of its HParams tab."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from decentralised_ppo.storage.atomic_write import write_atomic
from decentralised_ppo.storage.tensorboard_events import AGENT_TAG, FINAL_TAGS, encode_event, make_hparams_summary

EVENTS_FILE = "events.out.tfevents.0.hparams"
# A column counts as varied if it varies among rows that agree in this other column, which by default is `script`.
GROUPING_COLUMNS = {"method": None, "env_id": None, "xi": "method", "kappa": "method", "script": "method"}


def get_tensorboard_directory(study_directory: Path, run_directories: Collection[Path]) -> Path:
    """Return the deepest directory that holds all runs. TensorBoard names runs from there, and shows about 35 characters."""
    conditions_directories = {run_directory.parents[1] for run_directory in run_directories}
    return conditions_directories.pop() if len(conditions_directories) == 1 else study_directory


def was_varied(name: str, rows: Sequence[dict[str, Any]]) -> bool:
    """Return whether column `name` varies. A default that differs only between methods or between scripts does not count."""
    grouping_column = GROUPING_COLUMNS.get(name, "script")
    pairs = {(grouping_column and row[grouping_column], row[name]) for row in rows if name in row}
    return len(pairs) > len({group for group, _ in pairs})


def write_columns(study_directory: Path, tensorboard_directory: Path, rows: Sequence[dict[str, Any]], agent_count: int) -> None:
    """TensorBoard shows the first five settings and metrics, so the settings that vary and the final metrics go first."""
    from tensorboard.plugins.hparams import api_pb2
    from tensorboard.plugins.hparams.metadata import EXPERIMENT_TAG
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    types = {bool: api_pb2.DATA_TYPE_BOOL, int: api_pb2.DATA_TYPE_FLOAT64, float: api_pb2.DATA_TYPE_FLOAT64}
    data = HParamsPluginData()
    for name in dict.fromkeys(name for row in rows for name in row):
        data_types = {types.get(type(row[name]), api_pb2.DATA_TYPE_STRING) for row in rows if name in row}
        data_type = data_types.pop() if len(data_types) == 1 else api_pb2.DATA_TYPE_STRING
        data.experiment.hparam_infos.add(name=name, type=data_type, differs=was_varied(name, rows))
    for tag in (*FINAL_TAGS, *(AGENT_TAG.format(seat=index) for index in range(agent_count))):
        data.experiment.metric_infos.add(name={"tag": tag})
    content = encode_event(file_version="brain.Event:2") + encode_event(summary=make_hparams_summary(EXPERIMENT_TAG, data))

    path = tensorboard_directory / EVENTS_FILE
    if not path.exists() or path.read_bytes() != content:
        write_atomic(path, content)
    for other in {*study_directory.glob(EVENTS_FILE), *study_directory.glob(f"*/{EVENTS_FILE}")} - {path}:
        other.unlink(missing_ok=True)  # TensorBoard would read whichever it found first
