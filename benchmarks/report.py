"""Turns timings into a Markdown table, and describes the machine that they were measured on."""

import math
import platform
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median

from benchmarks.time_to_score import TimeToScore
from benchmarks.timing import Timing
from decentralised_ppo.common.cpu_count import count_usable_cores
from decentralised_ppo.errors import Stop

PLAIN_PORT, PEER, BARE_ENV = "plain port", "JAX peer", "bare environment"


@dataclass
class Row:
    env_id: str
    name: str
    command: list[str]
    jobs: int = 1
    timings: list[Timing] = field(default_factory=list)  # one per repeat
    arrivals: list[TimeToScore | None] = field(default_factory=list)  # one per repeat, with --score

    @property
    def speeds(self) -> list[float]:
        return [timing.timesteps_per_second for timing in self.timings]


def check_json_path(path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise Stop(f"--json must name a file in a directory that exists, not {path}")


def describe_hardware() -> str:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpu_info.read_text() if cpu_info.exists() else "")
    software = [f"{platform.system()} {platform.machine()}", f"Python {platform.python_version()}"]
    for package in ("torch", "jax"):
        with suppress(PackageNotFoundError):
            software.append(f"{package} {version(package)}")
    return f"{model[1] if model else platform.processor()}, cores: {count_usable_cores()}; {', '.join(software)}"


def format_markdown_table(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_speed_table(rows: list[Row]) -> str:
    """Format medians over repeats. Ratios compare contenders on one environment; memory is the maximum over repeats."""
    speeds = {(row.env_id, row.name): median(row.speeds) for row in rows}
    references = [name for name in (PLAIN_PORT, PEER, BARE_ENV) if any(row.name == name for row in rows)]
    columns = ["timesteps/s", "range", *(f"× {name}" for name in references), "first update (s)", "peak memory (MB)"]
    lines = [["environment", "contender", "ran on", *columns], ["---"] * 3 + ["---:"] * len(columns)]
    for row in rows:
        speed = median(row.speeds)
        lines.append(
            [
                row.env_id,
                row.name,
                f"{row.timings[0].device}, {row.timings[0].precision}",
                f"{speed:,.0f}",
                f"{min(row.speeds):,.0f} to {max(row.speeds):,.0f}" if len(row.speeds) > 1 else "",
                *(f"{speed / speeds[row.env_id, name]:.2f}" if (row.env_id, name) in speeds else "" for name in references),
                f"{median(timing.first_update_seconds for timing in row.timings):.1f}",
                f"{max(timing.peak_megabytes for timing in row.timings):,.0f}",
            ]
        )
    return format_markdown_table(lines)


def format_time_to_score_table(rows: list[Row]) -> str:
    """Format medians over seeds, in which a seed that never reached the score counts as the slowest."""
    header = ["contender", "seeds that reached the score", "timesteps", "whole command (s)", "training alone (s)"]
    lines = [header, ["---"] + ["---:"] * 4]
    for row in rows:
        cells = [row.name, f"{sum(map(bool, row.arrivals))} of {len(row.arrivals)}"]
        for metric, format_spec in (("timesteps", ",.0f"), ("whole_seconds", ".1f"), ("training_seconds", ".1f")):
            value = median(getattr(result, metric) if result else math.inf for result in row.arrivals)
            cells.append("never" if value == math.inf else format(value, format_spec))
        lines.append(cells)
    return format_markdown_table(lines)
