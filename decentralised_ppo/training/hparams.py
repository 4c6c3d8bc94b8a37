"""A run's settings and final metrics, for TensorBoard's HParams tab."""

from pathlib import Path
from typing import Any

import numpy as np

from decentralised_ppo.common.final_episodes import count_final_episodes
from decentralised_ppo.errors import file_errors
from decentralised_ppo.storage.tensorboard_events import AGENT_TAG, FINAL_TAGS, make_hparams_row, make_hparams_summary


def make_settings_summary(config: dict[str, Any]) -> dict[str, Any]:
    """Include every setting. TensorBoard lists first those that differ between runs."""
    from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData()
    for name, value in make_hparams_row(config["settings"], config["script_name"]).items():
        field_name = "bool_value" if isinstance(value, bool) else "string_value" if isinstance(value, str) else "number_value"
        setattr(data.session_start_info.hparams[name], field_name, value)
    return make_hparams_summary(SESSION_START_INFO_TAG, data)


def compute_final_metrics(episodes_path: Path, agent_count: int) -> dict[str, float]:
    """Return the means over the final episodes, as the report defines them."""
    with file_errors(episodes_path):
        rows = episodes_path.read_bytes().splitlines()[1:] if episodes_path.exists() else []
    if not rows:
        return {}
    final_rows = rows[-count_final_episodes(len(rows)) :]
    means = np.loadtxt(final_rows, delimiter=",", usecols=range(2 + 2 * agent_count), ndmin=2).mean(0)
    # These are the step, the length, the returns and the scores.
    returns, scores = means[2:].reshape(2, agent_count)
    metrics = dict(zip(FINAL_TAGS, (returns.sum(), scores.sum(), means[1])))
    return metrics | {AGENT_TAG.format(seat=index): value for index, value in enumerate(returns)}
