"""Action masks from an environment's methods: MaskablePPO's `action_masks`, and SMAC's `get_avail_actions`."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from decentralised_ppo.games.adapters.env_wrapper import EnvWrapper
from decentralised_ppo.games.adapters.gymnasium_wrapper import GymnasiumEnvWrapper, is_sequence
from decentralised_ppo.games.adapters.pettingzoo_wrappers import AECEnvWrapper
from decentralised_ppo.games.adapters.space_adapter import SpaceAdapter

METHOD_NAMES = ("action_masks", "get_avail_actions", "get_avail_agent_actions")


class MaskReader:
    """Calls a method that takes one agent, or that returns the masks of all agents or of the one whose turn it is."""

    def __init__(self, method: Callable[..., Any], name: str, wrapper: EnvWrapper, adapters: Sequence[SpaceAdapter]) -> None:
        self.method, self.agents = method, [adapter.agent for adapter in adapters]
        self.sizes = [sum(adapter.actions.sizes) for adapter in adapters]
        self.takes_agent = any(
            parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            for parameter in inspect.signature(method).parameters.values()
        )
        is_gymnasium = isinstance(wrapper, GymnasiumEnvWrapper)
        self.takes_index = name == "get_avail_agent_actions" or (is_gymnasium and self.agents[0] == "agent_0")
        # Where one agent acts at a time, a sequence of masks may belong to the parts of its action.
        has_parts = any(len(adapter.actions.sizes) > 1 for adapter in adapters)
        self.lists_parts = has_parts and (len(adapters) == 1 or isinstance(wrapper, AECEnvWrapper))

    def start_step(self, active_agents: Collection[Any]) -> None:
        self.active_agents = active_agents
        self.masks: Mapping[Any, Any] | None = None

    def read_mask(self, adapter: SpaceAdapter) -> np.ndarray:
        if self.takes_agent:
            mask = self.method(self.agents.index(adapter.agent) if self.takes_index else adapter.agent)
        else:
            self.masks = self.split_by_agent(self.method()) if self.masks is None else self.masks
            mask = self.masks.get(adapter.agent)
        codec = adapter.actions
        if mask is None:
            return codec.full_mask
        if isinstance(codec.space, spaces.Discrete) and is_sequence(mask) and not np.any(mask[codec.sizes[0] :]):
            mask = mask[: codec.sizes[0]]  # SMAC's API pads each mask to the longest
        return codec.flatten_mask(mask)

    def split_by_agent(self, masks: Any) -> Mapping[Any, Any]:
        if isinstance(masks, Mapping) and any(agent in masks for agent in self.agents):
            return masks
        if is_sequence(masks) and len(masks) and not self.lists_parts:
            if is_sequence(masks[0]) or isinstance(masks[0], Mapping):
                for agents in (self.agents, self.active_agents):
                    if len(masks) == len(agents):
                        return dict(zip(agents, masks))
            elif len(masks) == sum(self.sizes):
                return dict(zip(self.agents, np.split(np.asarray(masks), np.cumsum(self.sizes)[:-1])))
        return dict.fromkeys(self.agents, masks)


def find_mask_reader(wrapper: EnvWrapper, adapters: Sequence[SpaceAdapter]) -> MaskReader | None:
    for name in METHOD_NAMES:
        if method := wrapper.find_method(name):
            return MaskReader(method, name, wrapper, adapters)
    return None
