"""The Atari environments, which call their emulators directly."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.common.jit import jit
from decentralised_ppo.common.threads import ThreadPool
from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.images import to_greyscale_84
from decentralised_ppo.games.adapters.observations import GreyscalePreprocessor, ObservationPreprocessor
from decentralised_ppo.games.interface import Games, GameSpec, Step
from decentralised_ppo.games.registry import check_observation_type, open_env, wrap_env_errors
from decentralised_ppo.games.roms import get_rom_directory
from decentralised_ppo.games.spin_pool import SpinPool


@cache
def compile_emulator_loops(pixels: bool, parallel: bool) -> tuple[Callable[..., None], ...]:
    """Return compiled loops that step all emulators and one emulator, and the C function that reads an observation."""
    from multi_agent_ale_py.ale_python_interface import ale_lib

    act, game_over, lives = ale_lib.actMulti, ale_lib.game_over, ale_lib.lives
    read_observation = ale_lib.getScreenGrayscale if pixels else ale_lib.getRAM

    @jit
    def emulate_frames(ale: int, frame_count: int, ale_actions: Any, alive: Any, score: Any, observations: Any) -> None:
        """Repeat `ale_actions` for `frame_count` frames, as PettingZoo does. `observations` gets the last, newest first."""
        rewards, life_counts = np.zeros(4, np.int32), np.zeros(4, np.int32)
        for frame in range(frame_count):
            act(ale, ale_actions.ctypes, rewards.ctypes)
            if frame >= frame_count - len(observations):
                read_observation(ale, observations[frame_count - 1 - frame].ctypes)
            lives(ale, life_counts.ctypes)
            ended = game_over(ale)
            for agent in range(len(alive)):
                if alive[agent]:
                    score[agent] += rewards[agent]
                    if ended or life_counts[agent] < 0:
                        alive[agent], ale_actions[agent] = False, 0
            if not alive.any():
                break

    @jit(parallel=parallel)  # Python's threads would take longer to wake than the emulators take to run
    def emulate_all(handles: Any, frame_counts: Any, ale_actions: Any, alive: Any, score: Any, observations: Any) -> None:
        for n in numba.prange(len(handles)):
            emulate_frames(handles[n], frame_counts[n], ale_actions[n], alive[n], score[n], observations[n])

    @jit
    def emulate_one(
        n: int, handles: Any, frame_counts: Any, ale_actions: Any, alive: Any, score: Any, observations: Any
    ) -> None:
        emulate_frames(handles[n], frame_counts[n], ale_actions[n], alive[n], score[n], observations[n])

    return emulate_all, emulate_one, read_observation


class RamPreprocessor(ObservationPreprocessor):
    """The console's RAM, as uint8."""

    blank = np.zeros(128, np.uint8)

    def preprocess(self, observation: Any) -> np.ndarray:
        if np.shape(observation) != self.blank.shape:
            raise Stop(
                f"an observation has shape {np.shape(observation)}, not that of RAM; pass obs_type='ram' to the environment"
            )
        return np.array(observation, np.uint8)


class Atari(Games):
    """Any PettingZoo Atari environment, with its emulators stepped on threads."""

    def __init__(self, spec: GameSpec) -> None:
        from multi_agent_ale_py import ALEInterface

        self.pixels = spec.pixels
        obs_type = spec.env_kwargs.get("obs_type", "grayscale_image" if self.pixels else "ram")
        check_observation_type(spec.env_id, spec.pixels, images=obs_type != "ram")
        rom_directory = get_rom_directory(spec.rom_path)
        kwargs = {"auto_rom_install_path": rom_directory, **spec.env_kwargs, "obs_type": obs_type}
        try:
            env = open_env(spec.env_id, kwargs).unwrapped
        except Stop as error:
            if isinstance(error.__cause__, OSError):
                raise Stop(
                    f"no ROM for {spec.env_id} in {rom_directory}; give --rom-path a directory that AutoROM filled"
                ) from None
            raise
        self.agents, self.action_mapping = list(env.possible_agents), np.asarray(env.action_mapping, np.int32)
        self.num_actions = [len(self.action_mapping)] * len(self.agents)
        self.env, self.frame_skip, self.threads = env, spec.frame_skip, ThreadPool(spec.threads)
        with wrap_env_errors(spec.env_id):
            self.max_frames = max(math.ceil(env.max_cycles), 1)
        self.emulators = [ALEInterface() for _ in range(spec.num_envs)]
        self.handles = np.array([ale.obj for ale in self.emulators])
        self.emulate, self.emulate_one, self.read_observation = compile_emulator_loops(spec.pixels, parallel=spec.threads > 1)
        numba.set_num_threads(min(spec.threads, spec.num_envs, vars(numba.config)["NUMBA_NUM_THREADS"]))
        # A reset emulates hundreds of frames while the others wait. These two always reach the same state, so it is cached.
        self.has_fixed_start = spec.env_id in ("space_invaders", "pong") and set(spec.env_kwargs) <= {"max_cycles"}
        # Sprites flicker, so an image is the maximum of the last two screens. That would corrupt RAM.
        self.observation_shape = (spec.num_envs, 2, *env.ale.getScreenDims()[::-1]) if self.pixels else (spec.num_envs, 1, 128)

    def reset(self, seeds: list[int]) -> Step:
        for ale, seed in zip(self.emulators, seeds):  # one by one, since loading a ROM rewrites tables that all share
            ale.setFloat("repeat_action_probability", 0.0)
            ale.setInt("random_seed", seed)
            ale.loadROM(self.env.rom_path)
            ale.setMode(self.env.mode)
        self.alive = np.ones((len(seeds), len(self.agents)), bool)
        self.frame_counts = np.zeros(len(seeds), int)
        self.initial_state: tuple[np.ndarray, np.ndarray] | None = None
        frames = np.stack(self.threads.map(self.reset_emulator, range(len(seeds))))
        if self.has_fixed_start:
            self.initial_state = self.save_emulator(0), frames[0].copy()
        score = np.zeros(self.alive.shape, np.float32)
        return Step.from_shared_episode([frames] * len(self.agents), score, np.ones(len(seeds), bool)).to(self.device)

    def enable_fusion(self, fuser: Any) -> None:
        """With a GPU, the cores are idle between steps, so the emulators' threads can spin and need not sleep."""
        self.emulate = SpinPool(self.emulate_one, len(self.emulators), self.threads.count)

    def close(self) -> None:
        if isinstance(self.emulate, SpinPool):
            self.emulate.close()

    def reset_emulator(self, env_index: int) -> np.ndarray:
        self.alive[env_index], self.frame_counts[env_index] = True, 0
        if self.initial_state:
            self.load_emulator(env_index, self.initial_state[0])
            return self.initial_state[1]
        self.emulators[env_index].reset_game()
        observations = np.zeros(self.observation_shape[1:], np.uint8)
        self.read_observation(self.emulators[env_index].obj, observations.ctypes.data)
        return self.to_frame(observations)

    def make_preprocessor(self) -> ObservationPreprocessor:
        return GreyscalePreprocessor() if self.pixels else RamPreprocessor()

    def to_frame(self, observations: np.ndarray) -> np.ndarray:
        return to_greyscale_84(np.maximum(*observations)) if self.pixels else observations[0]

    def step(self, actions: Tensor) -> Step:
        ale_actions = self.action_mapping[actions.cpu().numpy()] * self.alive
        frame_counts = np.minimum(self.frame_skip, self.max_frames - self.frame_counts)
        score, observations = np.zeros(ale_actions.shape, np.float32), np.zeros(self.observation_shape, np.uint8)
        self.emulate(self.handles, frame_counts, ale_actions, self.alive, score, observations)
        final_frames = np.stack(self.threads.map(self.to_frame, observations)) if self.pixels else observations[:, 0]
        self.frame_counts += frame_counts
        cut = self.alive & (self.frame_counts >= self.max_frames)[:, None]
        keep = self.alive & ~cut
        done, next_frames = ~keep.any(1), final_frames.copy()
        if done.any():
            next_frames[done] = self.threads.map(self.reset_emulator, np.flatnonzero(done))
        step = Step([next_frames] * len(self.agents), self.alive.copy(), score, keep, done)
        return (step._replace(cut=cut, last_frames=[final_frames] * len(self.agents)) if cut.any() else step).to(self.device)

    def save_emulator(self, env_index: int) -> np.ndarray:
        encoded: np.ndarray = self.emulators[env_index].encodeState(handle := self.emulators[env_index].cloneSystemState())
        self.emulators[env_index].deleteState(handle)
        return encoded

    def load_emulator(self, env_index: int, encoded: np.ndarray) -> None:
        self.emulators[env_index].restoreSystemState(handle := self.emulators[env_index].decodeState(encoded))
        self.emulators[env_index].deleteState(handle)

    def state(self) -> Any:
        states = [torch.from_numpy(self.save_emulator(env_index)) for env_index in range(len(self.emulators))]
        return {"emulators": states, "alive": self.alive.tolist(), "frame": self.frame_counts.tolist()}

    def restore(self, state: Any) -> bool:
        for env_index, encoded in enumerate(state["emulators"]):
            self.load_emulator(env_index, encoded.numpy())
        self.alive, self.frame_counts = np.array(state["alive"]), np.array(state["frame"])
        return True
