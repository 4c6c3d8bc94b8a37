"""TensorBoard's files: an event's bytes, and a run's settings as the HParams tab shows them. Nothing here imports torch."""

import io
import json
from typing import Any

from decentralised_ppo.storage.method_labels import join_agent_labels

FINAL_TAGS = ("final/team_return", "final/team_score", "final/episodic_length")
AGENT_TAG = "final/episodic_return-player{seat}"


def encode_event(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    RecordWriter(data := io.BytesIO()).write(Event(**fields).SerializeToString())
    return data.getvalue()


def make_hparams_summary(tag: str, data: Any) -> dict[str, Any]:
    from tensorboard.plugins.hparams import metadata

    return {"value": [{"tag": tag, "metadata": metadata.create_summary_metadata(data), "tensor": metadata.NULL_TENSOR}]}


def format_hparam(value: Any) -> bool | float | str:
    """Numbers stay numeric, so that TensorBoard can sort and plot by them. A list of equal values becomes one value."""
    if isinstance(value, list) and value and all(each == value[0] for each in value):
        return format_hparam(value[0])
    return value if isinstance(value, bool | int | float | str) else json.dumps(value)


def make_hparams_row(settings: dict[str, Any], script_name: str) -> dict[str, bool | float | str]:
    """Return a run's row. The method has its flag's name, since TensorBoard's filters corrupt Greek letters."""
    method = join_agent_labels(settings.get("regulariser") or [settings["algorithm"].lower()])
    other_settings = {
        name: format_hparam(value) for name, value in settings.items() if name not in ("regulariser", "algorithm")
    }
    return {"method": method, "script": script_name} | other_settings
