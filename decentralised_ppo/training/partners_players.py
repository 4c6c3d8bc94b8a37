"""The players of a pool of frozen partners, on the CPU in float32.

Shapes: N environments, A agents, M members of the pool, and R rows of a batch, each of which is one agent in one environment.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from decentralised_ppo.common.tensors import gumbel, overwrite
from decentralised_ppo.errors import Stop
from decentralised_ppo.games import Step, View
from decentralised_ppo.policies.agents import Agents, ScriptAgents
from decentralised_ppo.policies.batched_actor import BatchedActor
from decentralised_ppo.training.checkpointing.graph import ObjectGraph
from decentralised_ppo.training.checkpointing.names import NameResolver
from decentralised_ppo.training.checkpointing.nodes import Node, NodeReader
from decentralised_ppo.training.checkpointing.restore import GraphRestorer


class SinglePartner:
    """One agent of one member, in its own script's code. It acts in all N environments, and is used in its own."""

    def __init__(self, agents: Agents, member_index: int, agent_index: int, is_frozen: Tensor, first: Step) -> None:
        self.member_index, self.agent_index, self.is_frozen = member_index, agent_index, is_frozen[:, agent_index]
        self.noise_shape = (len(is_frozen), *agents.seats[agent_index].logits_shape)
        self.user_script = None if agents.is_stock else agents.script  # whose globals may hold state
        self.act = agents.make_act_function([agent_index], first)
        self.players = self.act.players

    def assign_members(self, member_indices: Tensor) -> None:
        self.is_used = (member_indices == self.member_index) & self.is_frozen

    def write_actions(
        self, actions: Tensor, step: Step, views: Sequence[View], last_actions: Tensor, rng: torch.Generator
    ) -> None:
        noise = {self.agent_index: gumbel(self.noise_shape, rng)}
        for agent_index, chosen in self.act(step, views, last_actions, noise).items():
            overwrite(actions[:, agent_index], chosen, where=self.is_used)


class BatchedPartners:
    """Stock agents of one shape, by (member index, agent index). One `Player` has a row for each position that is frozen."""

    user_script = None

    def __init__(self, sources: dict[tuple[int, int], ScriptAgents], member_count: int, is_frozen: Tensor) -> None:
        self.batched_actor = BatchedActor([agents.actors[agent_index] for (_, agent_index), agents in sources.items()])
        self.agent_indices = sorted({agent_index for _, agent_index in sources})
        self.actor_indices = torch.full((member_count, is_frozen.shape[1]), -1)  # [M, A]; −1 if not in this batch
        self.actor_indices[tuple(torch.tensor(list(sources)).T)] = torch.arange(len(sources))
        columns, self.row_envs = is_frozen[:, self.agent_indices].T.nonzero().T  # [R] each
        self.row_agents = torch.tensor(self.agent_indices)[columns]
        self.rows = columns * len(is_frozen) + self.row_envs  # of the agents' concatenated views
        agents = next(iter(sources.values()))
        seat = agents.seats[self.agent_indices[0]]
        self.noise_shape = (len(self.rows), *seat.logits_shape)
        self.players = agents.script.Player(self.batched_actor.actor, agents.args, seat, len(self.rows))

    def assign_members(self, member_indices: Tensor) -> None:
        actor_indices = self.actor_indices[member_indices[self.row_envs], self.row_agents]
        self.batched_actor.select_actors(actor_indices.clamp(min=0))
        self.is_used = actor_indices >= 0
        self.used_positions = self.row_envs[self.is_used], self.row_agents[self.is_used]

    def write_actions(
        self, actions: Tensor, step: Step, views: Sequence[View], last_actions: Tensor, rng: torch.Generator
    ) -> None:
        fields = zip(*(views[agent_index] for agent_index in self.agent_indices))
        view = View._make(None if parts[0] is None else torch.cat(parts).index_select(0, self.rows) for parts in fields)
        actions[self.used_positions] = self.players.act(view, gumbel(self.noise_shape, rng)).action[self.is_used]


class PlayerReader(NodeReader):
    """Leaves the parameters out of a checkpoint, since a resumed run reads them from the pool."""

    def read_node(self, value: Any) -> Node:
        return Node("external", {}) if isinstance(value, nn.Parameter) else super().read_node(value)


class PartnerPlayers:
    """Plays the agents that are frozen, `is_frozen` [N, A], each with the member that is assigned to its environment.

    A member takes over an environment as an episode starts, when `keep` is false, which clears its player's memory.
    """

    def __init__(self, members: Sequence[Agents], is_frozen: Tensor, first: Step) -> None:
        self.partners: list[SinglePartner | BatchedPartners] = []
        batches: dict[Any, dict[tuple[int, int], ScriptAgents]] = {}
        for agent_index in is_frozen.any(0).nonzero()[:, 0].tolist():
            for member_index, agents in enumerate(members):
                if isinstance(agents, ScriptAgents) and agents.is_stock and not agents.args.pixels:
                    shapes = [(name, value.shape) for name, value in agents.actors[agent_index].state_dict().items()]
                    key = (agents.script, agents.seats[agent_index]._replace(number=0, name=""), *shapes)
                    batches.setdefault(key, {})[member_index, agent_index] = agents
                else:
                    self.partners.append(SinglePartner(agents, member_index, agent_index, is_frozen, first))
        self.partners += [BatchedPartners(sources, len(members), is_frozen) for sources in batches.values()]
        self.assign_members(torch.zeros(len(is_frozen), dtype=torch.long))
        self.graphs = []  # of all that the players can reach, one for each script
        for script in dict.fromkeys(partner.user_script for partner in self.partners):
            reader = PlayerReader(NameResolver(vars(script) if script else {}), [], saves_gradients=False)
            players = [partner.players for partner in self.partners if partner.user_script is script]
            self.graphs.append(ObjectGraph(reader, {"partners": players}))

    def assign_members(self, member_indices: Tensor) -> None:
        """Let member `member_indices[n]` play in environment n."""
        for partner in self.partners:
            partner.assign_members(member_indices)
        self.used_partners = [partner for partner in self.partners if partner.is_used.any()]

    def replace_actions(
        self, actions: Tensor, step: Step, views: Sequence[View], last_actions: Tensor, rng: torch.Generator
    ) -> Tensor:
        """Return a copy of `actions` [N, A] on the CPU, in which the frozen agents have their own."""
        actions = actions.to("cpu", copy=True)
        for partner in self.used_partners:
            partner.write_actions(actions, step, views, last_actions, rng)
        return actions

    def serialise_state(self) -> list[dict[str, Any]]:
        return [graph.serialise() for graph in self.graphs]

    def restore_state(self, saved_graphs: Sequence[dict[str, Any]]) -> None:
        try:
            for graph, saved in zip(self.graphs, saved_graphs, strict=True):
                GraphRestorer(graph, saved, "cpu", torch.device("cpu"), restores_constants=False).restore()
        except (ValueError, LookupError, AttributeError, ImportError) as error:
            problem = f"the partners' saved state does not fit their scripts ({error})"
            raise Stop(f"{problem}; resume with the same --partner-scripts") from error
