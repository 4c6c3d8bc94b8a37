"""Choosing a rollout's fast paths: which part is one graph, whether weights are cached, and whether agents run concurrently."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn

from decentralised_ppo.common.hooks import has_hooks
from decentralised_ppo.graphs import is_inside_graph
from decentralised_ppo.gru import frozen
from decentralised_ppo.storage.code_hash import is_stock_class, is_stock_function

MAX_GRAPH_STEPS = 1024  # in a rollout that is recorded as one CUDA graph


def has_stock_rollout(team: Any) -> bool:
    """Whether all the script's code that a rollout calls is stock, so that it changes no weight."""
    parts = [team, *(getattr(agent, name, None) for agent in team.agents for name in ("player", "buffer", "actor"))]
    agent_methods = [type(agent).act for agent in team.agents if hasattr(type(agent), "act")]
    return all(map(is_stock_class, set(map(type, parts)))) and all(map(is_stock_function, agent_methods))


def has_shared_parameters(agents: list[Any]) -> bool:
    """Whether two agents, or one agent's actor and critic, have a parameter in common."""
    by_agent = [
        {id(weight) for part in vars(agent).values() if isinstance(part, nn.Module) for weight in part.parameters()}
        for agent in agents
    ]
    networks = [getattr(agent, name) for agent in agents for name in ("actor", "critic") if hasattr(agent, name)]
    by_network = [set(map(id, network.parameters())) for network in networks if isinstance(network, nn.Module)]
    return any(sum(map(len, groups)) > len(set().union(*groups)) for groups in (by_agent, by_network))


def capture_rollout(team: Any, act: Callable[..., Any], collect: Callable[..., Any]) -> tuple[Any, Any]:
    """Returns `act` and `collect`, optimised. A GPU captures all of `collect` if the environments are tensor code.

    `act` is captured too, for wherever `collect` runs as written.
    """
    envs, hardware, num_steps = team.games, team.hardware, team.args.num_steps
    is_stock = has_stock_rollout(team)

    @wraps(collect)
    def collect_from_step(step: Any, rng_draws: Any, has_constant_weights: bool, *inputs: Any) -> Any:
        # A CUDA graph of one step would go on reading the converted weights that it recorded.
        may_freeze = has_constant_weights and (not hardware.graphs or is_inside_graph())
        team.step = step
        with envs.use_rng_draws(rng_draws), frozen([agent.actor for agent in team.agents if may_freeze]), torch.no_grad():
            result = collect(*inputs)
        step, team.step = team.step, None
        return step, result

    is_one_graph = hardware.graphs and envs.tensor_code and num_steps <= MAX_GRAPH_STEPS
    captured = hardware.capture(collect_from_step) if is_one_graph else collect_from_step

    def collect_rollout(*inputs: Any) -> Any:
        hardware.is_serial = has_shared_parameters(team.agents)  # or two branches would write to one gradient at once
        has_actor_hooks = any(has_hooks(module) for agent in team.agents for module in agent.actor.modules())
        # `team.step` is replaced after each rollout, so it enters the graph as an argument and not as guarded state.
        step, team.step = team.step, None
        team.step, result = captured(step, envs.sample_rng_draws(num_steps), is_stock and not has_actor_hooks, *inputs)
        return result

    uses_threads = team.act_on_threads and hardware.cpu_graphs and hardware.threads.count > 1
    return act if uses_threads else hardware.capture(act), collect_rollout
