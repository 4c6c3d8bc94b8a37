"""Training with frozen partners, as a vector environment that chooses their actions itself.

A learner sees every agent, but one that is frozen is never `present`, so it learns nothing there and needs no other change.
Shapes: N environments, A agents, M members of the pool.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.games import Games, Step
from decentralised_ppo.policies.agents import make_action_generator
from decentralised_ppo.policies.loader import Loader
from decentralised_ppo.policies.pool import can_complete_team, list_learner_groups, read_member
from decentralised_ppo.policies.saved_run import describe_env_change
from decentralised_ppo.training.partners_players import PartnerPlayers

SAVED_TENSORS = ("last_actions", "learner_scores", "member_indices")


class PartnerLoader(Loader):
    """Names a refusal's fix as a flag of training."""

    script_flag = "--partner-scripts"


class PartnerEnvs(Games):
    """Wraps `envs`, which are on the CPU. In each episode, one member of `args.partner_pool` plays all frozen agents."""

    def __init__(self, envs: Games, args: Any) -> None:
        self.envs, self.args = envs, args
        self.agents, self.num_actions, self.action_shape = envs.agents, envs.num_actions, envs.action_shape
        self.image_shapes, self.take_turns, self.data_files = envs.image_shapes, envs.take_turns, envs.data_files
        groups = list_learner_groups(args.train_agents, self.agents)
        group_indices = torch.arange(args.num_envs) % len(groups)
        self.is_learner = torch.tensor([[agent in group for agent in self.agents] for group in groups])[group_indices]  # [N, A]
        members = args.partner_pool["members"]
        eligible = [[can_complete_team(member["agents"], group, self.agents) for member in members] for group in groups]
        self.member_weights = torch.tensor(eligible).float()[group_indices]  # [N, M]
        self.infos: dict[int, dict[str, float]] = {}  # of the episodes that have just ended, by environment index
        envs.info_listener = self.infos.__setitem__

    def load_players(self, first: Step) -> PartnerPlayers:
        loader = PartnerLoader([Path(path).expanduser() for path in self.args.partner_scripts], self.args.trust_scripts)
        runs = [read_member(member, Path(member["run"])) for member in self.args.partner_pool["members"]]
        for run in runs:
            if run.config["action_shape"] != list(self.action_shape):
                raise Stop(f"--partners: {run.run_directory} has other action heads than this run; use runs of this script")
        if warning := describe_env_change(runs, self.data_files):
            logger.warning(f"warning: {warning}")
        seats = self.envs.seats(first)
        return PartnerPlayers([loader.load_agents(run, seats, first) for run in runs], ~self.is_learner, first)

    def reset(self, seeds: list[int]) -> Step:
        self.latest_step = step = self.envs.reset(seeds)
        if not hasattr(self, "players"):  # they need the shapes of a step
            self.players = self.load_players(step)
        self.generator = make_action_generator(seeds[0])
        self.last_actions = torch.zeros(*self.is_learner.shape, *self.action_shape, dtype=torch.long)
        self.learner_scores = torch.zeros(len(seeds), dtype=torch.float64)
        self.member_indices = torch.zeros(len(seeds), dtype=torch.long)
        self.sample_partners(torch.arange(len(seeds)))
        return self.hide_frozen_agents(step)

    def sample_partners(self, env_indices: Tensor) -> None:
        self.member_indices[env_indices] = torch.multinomial(self.member_weights[env_indices], 1, generator=self.generator)[
            :, 0
        ]
        self.players.assign_members(self.member_indices)

    def hide_frozen_agents(self, step: Step) -> Step:
        cut = None if step.cut is None else step.cut & self.is_learner
        return step._replace(present=step.present & self.is_learner, keep=step.keep & self.is_learner, cut=cut)

    def step(self, actions: Tensor) -> Step:
        views = self.envs.views(self.latest_step)
        self.last_actions = self.players.replace_actions(actions, self.latest_step, views, self.last_actions, self.generator)
        self.latest_step = step = self.envs.step(self.last_actions)
        self.learner_scores += (step.score * self.is_learner).sum(1)
        if ended := np.flatnonzero(step.done.numpy()).tolist():
            scores = self.learner_scores.tolist()
            for n in ended:
                info = self.infos.pop(n, {}) | {"learner_score": scores[n]}
                if self.info_listener:
                    self.info_listener(n, info)
            self.learner_scores.masked_fill_(step.done, 0)
            self.sample_partners(torch.tensor(ended))
        return self.hide_frozen_agents(step)

    def state(self) -> Any:
        if (env_state := self.envs.state()) is None:
            return None
        return {
            "envs": env_state,
            "step": self.latest_step._asdict(),
            "generator": self.generator.get_state(),
            "players": self.players.serialise_state(),
            **{name: getattr(self, name).clone() for name in SAVED_TENSORS},
        }

    def restore(self, state: Any) -> bool:
        if not self.envs.restore(state["envs"]):
            return False
        self.latest_step = Step(**state["step"])
        self.generator.set_state(state["generator"])
        vars(self).update({name: state[name].clone() for name in SAVED_TENSORS})
        self.players.restore_state(state["players"])
        self.players.assign_members(self.member_indices)
        return True

    def close(self) -> None:
        self.envs.close()
