"""Shared by the plain port and the peer: the dissertation's Table 5.1, and the files of a run directory that timing reads."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LEARNING_RATE = 2.5e-4
ADAM_EPS = 1e-5
GAMMA = 0.99
GAE_LAMBDA = 0.95
NUM_MINIBATCHES = 4
UPDATE_EPOCHS = 4
CLIP_COEF = 0.1
ENT_COEF = 0.01
VF_COEF = 0.5
MAX_GRAD_NORM = 0.5
FRAME_STACK = 4
# The RAM script's tuned recipe, for the peer. A test checks that the two are equal.
TUNED: dict[str, Any] = {
    "clip_rewards": False,
    "frame_stack": 1,
    "num_steps": 64,
    "bptt_steps": 16,
    "learning_rate": 3e-3,
    "gamma": 0.95,
    "gae_lambda": 0.9,
    "update_epochs": 3,
    "clip_coef": 0.2,
    "ent_coef": 0.03,
    "anneal_ent_coef": True,
    "encoder_size": 64,
    "layer_norm": True,
    "actor_size": 32,
    "critic_size": 64,
    "recurrent_critic": False,
    "critic_context": True,
    "norm_obs": True,
    "norm_values": True,
    "separate_clips": True,
}


@dataclass
class RunArgs:
    run_dir: Path
    """where config.json and updates.csv go"""
    total_timesteps: int = 1_000_000
    """timesteps to train for; one is a step of one environment"""
    num_envs: int = 16
    """parallel environments"""
    num_steps: int = 256
    """steps of each environment in a rollout"""
    actor_size: int = 512
    """width of the actor's GRU"""
    critic_size: int = 128
    """width of the critic's GRU"""
    seed: int = 1
    """seeds the environments, the weights and the sampling"""
    cuda: bool = True
    """use a GPU if there is one"""

    def __post_init__(self) -> None:
        if min(self.num_envs, self.num_steps, self.actor_size, self.critic_size) < 1 or self.seed < 0:
            raise SystemExit("error: sizes must be at least 1, and --seed at least 0")
        if self.num_updates < 1:
            raise SystemExit(f"error: --total-timesteps must be at least one rollout, {self.batch_size}")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        return self.total_timesteps // self.batch_size


class RunLogger:
    """Writes the `step` and `seconds` columns as the training scripts do, so that every contender is timed by the same code."""

    def __init__(self, run_dir: Path, device: str, precision: str) -> None:
        self.updates_path = run_dir / "updates.csv"
        if self.updates_path.exists():
            raise SystemExit(f"error: --run-dir {run_dir} already holds a run; choose another directory")
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / "config.json").write_text(json.dumps({"device": device, "precision": precision}))
        self.updates_path.write_text("step,seconds,team_mean\n")
        self.episodes_path = run_dir / "episodes.csv"
        self.episodes_path.write_text("step,score\n")
        self.start_time = time.perf_counter()

    def record_episodes(self, episodes: Iterable[tuple[int, float]]) -> None:
        """Append the final timestep and the team score of each of `episodes`."""
        with self.episodes_path.open("a") as file:
            file.writelines(f"{step},{score}\n" for step, score in episodes)

    def record_update(self, step: int, team_mean: float) -> None:
        """`team_mean` is the team's mean over the episodes that ended in this update, or NaN if none did."""
        seconds = time.perf_counter() - self.start_time
        with self.updates_path.open("a") as file:
            file.write(f"{step},{seconds},{team_mean}\n")
        print(f"step {step}  seconds {seconds:.1f}  team's mean {team_mean:.2f}", flush=True)
