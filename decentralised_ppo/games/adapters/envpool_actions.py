"""Convert actions and masks for all of EnvPool's environments at once. Shapes: N environments, A agents, P heads, K actions."""

import math

import numpy as np
from gymnasium import spaces

from decentralised_ppo.games.adapters.actions import make_action_codecs
from decentralised_ppo.games.adapters.envpool_task import EnvPoolTask, Rows

MASK_KEYS = ("info:players.action_mask", "info:legal_action_mask", "info:action_mask", "obs:action_mask")


class BatchCodec:
    """The agents' `ActionCodec`s as lookup tables."""

    def __init__(self, task: EnvPoolTask) -> None:
        self.task, spec = task, task.spec
        prefixes = [f"--env-id {spec.env_id} gave {agent}" for agent in task.agents]
        self.codecs = make_action_codecs(spec, dict(zip(prefixes, task.action_spaces)))
        self.action_shape, count = self.codecs[0].action_shape, max(codec.count for codec in self.codecs)
        part_count = abs(math.prod(task.action_spec.shape))
        self.values = np.zeros((len(self.codecs), count, part_count), task.action_spec.dtype)  # [A, K, parts]
        self.full_masks = np.zeros((len(self.codecs), 1, *self.action_shape, count), bool)  # [A, 1, (P,) K]
        for values, full_mask, codec in zip(self.values, self.full_masks, self.codecs):
            full_mask[..., : codec.count] = codec.full_mask
            last_indices = codec.full_mask.sum(-1) - 1
            for index in range(codec.count):
                values[index, : len(codec.sizes)] = np.ravel(codec.decode_action(np.minimum(index, last_indices)))
        self.agent_indices, self.part_indices = np.arange(len(self.codecs)), np.arange(part_count)
        self.is_identity = all(codec.start == 0 for codec in self.codecs)
        # MPE2's masks only mark its padding, which the action spaces have lost.
        has_mask = not (isinstance(task.action_spaces[0], spaces.Box) or task.find_key("info:players.action_size"))
        self.mask_key = task.find_key(*MASK_KEYS) if has_mask else None
        # A task with masks restricts its terminated agents itself.
        self.terminated_key = None if self.mask_key else task.find_key("info:players.terminated", "info:players.done")
        self.needs_masks = self.mask_key or self.terminated_key or not all(codec.full_mask.all() for codec in self.codecs)

    def decode_actions(self, actions: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Return a new array [N, ...] of EnvPool's actions: one for each player, or with turns the current player's."""
        if self.is_identity:
            values = actions.astype(self.values.dtype, order="C")
        elif self.action_shape:
            values = self.values[self.agent_indices[:, None], actions, self.part_indices]
        else:
            values = self.values[self.agent_indices, actions]
        if self.task.take_turns:
            return values[present]
        if len(self.codecs) == self.task.player_count:
            return np.ascontiguousarray(values)
        with_bots = np.zeros((len(values), self.task.player_count, *values.shape[2:]), values.dtype)
        with_bots[:, self.task.agent_players] = values
        return with_bots

    def get_masks(self, rows: Rows, present: np.ndarray) -> np.ndarray | None:
        """Return the legal actions [A, N, (P,) K], or None if all always are. A terminated agent has only its first."""
        if not self.mask_key:
            masks = self.full_masks.repeat(len(present), 1) if self.needs_masks else None
            if masks is not None and self.terminated_key:
                masks[rows[self.terminated_key].T, ..., 1:] = False
            return masks
        masks = rows[self.mask_key].swapaxes(0, 1).astype(bool, order="C")
        if self.task.take_turns:
            return masks | ~present.T[..., None]
        if self.task.player_count > 1:
            return masks
        if len(self.codecs[0].sizes) > 1:  # only some of Jumanji's tasks
            masks = np.array([list(map(self.codecs[0].flatten_mask, masks[0]))])
        return np.where(masks.any(-1, keepdims=True), masks, self.full_masks)  # a puzzle may have no legal move left
