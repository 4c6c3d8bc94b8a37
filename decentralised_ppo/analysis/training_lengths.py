"""The training lengths at which runs are compared, and which runs reach each."""

from collections.abc import Sequence
from math import inf

from decentralised_ppo.analysis.csv_logs import Columns
from decentralised_ppo.analysis.groups import RunRecord
from decentralised_ppo.analysis.run_metadata import RunMetadata


def _get_batch_size(config: RunMetadata) -> int:
    return (config.settings.get("num_envs") or 1) * (config.settings.get("num_steps") or 1)


def _get_stop_timestep(config: RunMetadata) -> int | None:
    """Return the timestep at which --stop-at last stopped the run, unless it has since finished or failed."""
    return None if config.status in ("finished", "failed") else config.stopped_at or None


def _get_completed_timesteps(config: RunMetadata) -> float:
    """Return the maximum training length at which the run counts as a seed."""
    if config.status != "finished":
        return _get_stop_timestep(config) or 0
    total = config.settings.get("total_timesteps")
    return total // _get_batch_size(config) * _get_batch_size(config) if total else inf


def list_training_lengths(configs: Sequence[RunMetadata]) -> list[int | None]:
    """Return the timesteps at which runs were stopped, in ascending order, followed by None for complete runs."""
    max_batch_size = max(map(_get_batch_size, configs))
    lengths: list[int] = []
    for timestep in sorted(filter(None, map(_get_stop_timestep, configs))):
        # One --stop-at value stops runs with different batch sizes at slightly different timesteps.
        if not lengths or timestep - lengths[-1] >= max_batch_size:
            lengths.append(timestep)
    include_complete = not lengths or any(config.status == "finished" for config in configs)
    return [*lengths, None] if include_complete else [*lengths]


def make_run_record(config: RunMetadata, up_to: int | None) -> RunRecord:
    """Return the run's record, with its status at the training length `up_to`."""
    completed = _get_completed_timesteps(config)
    if config.status == "finished" if up_to is None else completed >= up_to:
        return RunRecord(config)
    if config.has_complete_logs:
        return RunRecord(config, "stopped", f"trained for only {completed:,.0f} timesteps")
    return RunRecord(config, config.status, config.error)


def truncate_log(table: Columns, up_to: int | None) -> Columns:
    """Return the rows of `table` whose step does not exceed `up_to`."""
    if not table or up_to is None:
        return table
    row_count = table["step"].searchsorted(up_to, side="right")
    return {name: column[:row_count] for name, column in table.items()} if row_count else {}
