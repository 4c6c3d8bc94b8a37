"""Logging during a run: CSV files, TensorBoard, the tracker and the terminal."""

import csv
import io
import math
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.common.progress_bar import tqdm
from decentralised_ppo.errors import file_errors, logger
from decentralised_ppo.storage.run_directory import RunDirectory
from decentralised_ppo.storage.tensorboard_events import encode_event
from decentralised_ppo.training.flags import RunArgs
from decentralised_ppo.training.hparams import compute_final_metrics, make_settings_summary
from decentralised_ppo.training.tracking import Tracker

MAX_HEADER_CHANGES = 32  # each one rewrites a CSV file


def format_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def format_number(value: float) -> str:
    return f"{value + 0.0:.8g}"


class Outcomes(NamedTuple):
    """The rewards and episode ends of the T steps of a rollout."""

    rewards: Tensor  # [T, N, A]: as trained on
    scores: Tensor  # [T, N, A]: as the environment returned them
    done: Tensor  # [T, N] bool


class EpisodeStatistics:
    """Accumulates the length, returns and scores of each environment's episode across rollouts."""

    def __init__(self, env_count: int, agent_count: int) -> None:
        self.totals = np.zeros((env_count, 1 + 2 * agent_count))
        self.infos: list[deque[dict[str, float]]] = [deque() for _ in range(env_count)]  # of episodes that are not yet logged

    def add_info(self, env_index: int, info: dict[str, float]) -> None:
        """The `info_listener` of the environments. A key becomes one line of a header, so its whitespace is collapsed."""
        self.infos[env_index].append({" ".join(key.split()): value for key, value in info.items()})

    def pop_infos(self, done: Tensor) -> list[dict[str, float]]:
        """Return the info of each episode that ends in `done` [T, N], in the order of `add`."""
        return [self.infos[index].popleft() if self.infos[index] else {} for index in done.nonzero()[:, 1].tolist()]

    def add(self, start: int, outcomes: Outcomes) -> list[list[float]]:
        """Add a rollout that began at timestep `start`. Return each finished episode's step, length, returns, scores."""
        rewards, scores, done = outcomes
        episodes, increments = [], torch.cat([torch.ones_like(scores[..., :1]), rewards, scores], -1).cpu().numpy()
        for t, ended in enumerate(done.cpu().numpy()):
            self.totals += increments[t]
            if ended.any():
                episodes += [[start + (t + 1) * len(ended), *totals] for totals in self.totals[ended].tolist()]
                self.totals[ended] = 0
        return episodes


class MetricsLogger:
    """Logs each update."""

    def __init__(self, args: RunArgs, run_directory: RunDirectory, step: int, last_step: int) -> None:
        self.run_directory, self.agents, self.start, self.start_time = (
            run_directory,
            run_directory.config["agents"],
            step,
            time.monotonic(),
        )
        self.total, self.last_shown_time = last_step, -math.inf
        self.recent: deque[list[float]] = deque(maxlen=100)
        self.bar = tqdm(total=self.total, initial=step, unit=" timesteps", unit_scale=True, dynamic_ncols=True, disable=None)
        # Each start has its own event file, which a running TensorBoard picks up. It discards the steps from a START onward.
        self.event_file_name = f"events.out.tfevents.{time.time():.6f}.{run_directory.config['id']}"
        self.write_event(file_version="brain.Event:2")
        self.write_event(step=step + 1, session_log={"status": "START"})
        self.write_event(step=step + 1, summary=make_settings_summary(run_directory.config))
        self.headers: dict[str, list[str]] = {}
        self.header_change_count = 0
        self.omitted_columns: set[str] = set()
        self.tracker = Tracker(args, run_directory.path, run_directory.config) if args.track else None

    def write_event(self, **fields: Any) -> None:
        self.run_directory.append_log(self.event_file_name, encode_event(wall_time=time.time(), **fields))

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        self.write_event(step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]})

    def log_final_metrics(self, step: int) -> None:
        """These follow the last checkpoint, so resuming the run removes them."""
        self.write_scalars(step, compute_final_metrics(self.run_directory.path / "episodes.csv", len(self.agents)))

    def extend_header(self, name: str, columns: Iterable[str]) -> list[str]:
        """Return the header of the CSV file `name`, after appending those of `columns` that it lacks."""
        directory = self.run_directory
        if name not in directory.logs:
            self.headers[name] = list(dict.fromkeys(columns))
            directory.append_log(name, format_csv([self.headers[name]]))
        elif name not in self.headers:
            with file_errors(path := directory.path / name), path.open(encoding="utf-8", newline="") as file:
                self.headers[name] = next(csv.reader(file))
        known_columns = {*self.headers[name], *self.omitted_columns}
        if new_columns := [column for column in dict.fromkeys(columns) if column not in known_columns]:
            self.header_change_count += 1
            if self.header_change_count <= MAX_HEADER_CHANGES:
                self.headers[name] += new_columns
                directory.replace_header(name, format_csv([self.headers[name]]))
            else:
                logger.warning(f"{name} keeps gaining columns, so only TensorBoard has {', '.join(new_columns)}.")
                self.omitted_columns.update(new_columns)
        return self.headers[name]

    def write_episodes(self, episodes: list[list[float]], infos: list[dict[str, float]]) -> None:
        columns = ["step", "length", *(f"{kind}_{agent}" for kind in ("return", "score") for agent in self.agents)]
        header = self.extend_header("episodes.csv", columns + [f"info_{key}" for info in infos for key in info])
        keys = [column.removeprefix("info_") for column in header[len(columns) :]]
        rows = (
            [step, *map(format_number, totals), *(format_number(info[key]) if key in info else "" for key in keys)]
            for (step, *totals), info in zip(episodes, infos)
        )
        self.run_directory.append_log("episodes.csv", format_csv(rows))

    def write_metrics(self, step: int, seconds: float, metrics: Sequence[dict[str, float]]) -> None:
        row = {"seconds": seconds}
        # A cell is NaN if its agent does not log that metric, or if a resumed run no longer does.
        for name in dict.fromkeys(name for agent_metrics in metrics for name in agent_metrics):
            row |= {f"{name}_{agent}": values.get(name, math.nan) for agent, values in zip(self.agents, metrics)}
        header = self.extend_header("updates.csv", ["step", *row])
        cells = [step, *(format_number(row.get(column, math.nan)) for column in header[1:])]
        self.run_directory.append_log("updates.csv", format_csv([cells]))

    def log_update(
        self,
        step: int,
        seconds: float,
        episodes: list[list[float]],
        infos: list[dict[str, float]],
        metrics: Sequence[dict[str, float]],
        learning_rate: float,
    ) -> None:
        """`infos` has the environment's own metrics of each of `episodes`."""
        self.write_episodes(episodes, infos)
        self.write_metrics(step, seconds, metrics)
        scalars = {"charts/SPS": step / seconds, "charts/learning_rate": learning_rate}
        for key in dict.fromkeys(key for info in infos for key in info):
            scalars[f"info/{key}"] = statistics.fmean(info[key] for info in infos if key in info)
        by_agent = [{f"losses/{name}": value for name, value in agent_metrics.items()} for agent_metrics in metrics]
        if episodes:
            means = np.mean(episodes, 0)
            returns, scores = means[2:].reshape(2, -1)
            for agent_metrics, mean_return, mean_score in zip(by_agent, returns, scores):
                agent_metrics |= {"charts/episodic_return": mean_return, "charts/episodic_score": mean_score}
            scalars |= {
                "charts/team_return": returns.sum(),
                "charts/team_score": scores.sum(),
                "charts/episodic_length": means[1],
            }
        scalars |= {
            f"{tag}-player{index}": value
            for index, agent_metrics in enumerate(by_agent)
            for tag, value in agent_metrics.items()
        }
        self.write_scalars(step, scalars)
        if self.tracker:
            self.tracker.log(step, scalars)
        self.recent += (episode[2 : 2 + len(self.agents)] for episode in episodes)

    def show_progress(self, step: int) -> None:
        recent = "no episode yet"
        if self.recent:
            returns = np.mean(self.recent, 0)
            recent = f"team return {returns.sum():.2f} ({', '.join(f'{value:.1f}' for value in returns)})"
        if not self.bar.disable:
            self.bar.set_postfix_str(recent, refresh=False)
            self.bar.update(step - self.bar.n)
        elif step > self.start and (time.monotonic() - self.last_shown_time > 10 or step == self.total):
            self.last_shown_time = time.monotonic()
            speed = (step - self.start) / (self.last_shown_time - self.start_time)
            time_left = tqdm.format_interval((self.total - step) / speed)
            print(f"{step:,} of {self.total:,} timesteps, {recent}, {speed:,.0f} timesteps/s, {time_left} left", flush=True)

    def discard_stdout(self) -> None:
        """Redirect standard output to the null device, so that flushing it at exit cannot fail."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def close(self) -> None:
        self.bar.close()
        if self.tracker:
            self.tracker.close(failed=self.run_directory.config["status"] == "failed")
