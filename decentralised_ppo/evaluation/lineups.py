"""Plan the matches. A lineup holds a player index for each agent. A player is a run, or None for the random policy."""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.evaluation.flags import Args
from decentralised_ppo.policies.pool import (
    PoolMember,
    can_complete_team,
    describe_member,
    get_member_key,
    list_learner_groups,
    read_member,
)
from decentralised_ppo.policies.saved_run import SavedRun

Lineup = tuple[int, ...]


def sample_cross_play_lineups(player_count: int, agent_count: int, limit: int, seed: int) -> tuple[list[Lineup], int]:
    """Return up to `limit` lineups in which a guest player replaces one agent of a host player, and their total number.

    With two agents these are all ordered pairs. The total is linear in `agent_count`, not exponential.
    """
    position_count = agent_count if agent_count > 2 else agent_count - 1  # with two agents, guest and host are symmetric
    total = player_count * (player_count - 1) * position_count
    lineups = []
    for index in random.Random(seed).sample(range(total), min(limit, total)):
        pair_index, guest_position = divmod(index, position_count)
        offset, host = divmod(pair_index, player_count)
        guest = (host + 1 + offset) % player_count
        lineups.append(tuple(guest if agent_index == guest_position else host for agent_index in range(agent_count)))
    return sorted(lineups), total


class MatchPlan:
    """The `players` and `lineups` for `runs`, which share an environment. A run only plays the agents that it trained."""

    def __init__(self, runs: Sequence[SavedRun], args: Args) -> None:
        self.runs, self.args, self.agents = runs, args, runs[0].config["agents"]
        self.players: list[SavedRun | None] = [*runs, None] if args.cross_play and args.random else [*runs]
        self.trained_agents = [player.trained_agents if player else self.agents for player in self.players]
        self.full_teams = [index for index, trained in enumerate(self.trained_agents) if trained == self.agents]
        mixed, total = self.plan_cross_play() if args.cross_play else self.plan_pool_matches()
        if 0 < len(mixed) < total:
            logger.warning(f"warning: playing {len(mixed):,} of {total:,} mixed matches; --max-matches sets the limit")
        self.lineups = [(index,) * len(self.agents) for index in self.full_teams] + sorted(mixed)
        if not self.lineups:
            raise Stop(f"{runs[0].run_directory} trained only some agents, so it needs mixed matches; raise --max-matches")

    def make_lineup(self, player_index: int, own_agents: Collection[str], partner_index: int) -> Lineup:
        return tuple(player_index if agent in own_agents else partner_index for agent in self.agents)

    def sample_matches[Match](self, matches: list[Match]) -> list[Match]:
        limit = min(self.args.max_matches, len(matches))
        return [matches[index] for index in sorted(random.Random(self.args.seed).sample(range(len(matches)), limit))]

    def plan_cross_play(self) -> tuple[list[Lineup], int]:
        """Return the mixed lineups to play, and their total number. Those of runs that trained only some agents come first."""
        partial = {
            self.make_lineup(index, trained, partner_index)
            for index, trained in enumerate(self.trained_agents)
            for partner_index, partner_agents in enumerate(self.trained_agents)
            if trained != self.agents and can_complete_team(partner_agents, trained, self.agents)
        }
        lineups = self.sample_matches(sorted(partial))
        limit = self.args.max_matches - len(lineups)
        mixed, total = sample_cross_play_lineups(len(self.full_teams), len(self.agents), limit, self.args.seed)
        if not total + len(partial):
            raise Stop("--cross-play needs two agents, and either two runs that can form a team or one run and random play")
        return lineups + [tuple(self.full_teams[index] for index in lineup) for lineup in mixed], total + len(partial)

    def plan_pool_matches(self) -> tuple[list[Lineup], int]:
        """Like `plan_cross_play`, for each run with its own frozen partners, as in training. They are added to `players`."""
        matches = [
            (index, learners, member)
            for index, run in enumerate(self.runs)
            for member in run.pool_members
            for learners in list_learner_groups(run.trained_agents, self.agents)
            if can_complete_team(member["agents"], learners, self.agents)
        ]
        player_indices = {get_member_key(describe_member(run)): index for index, run in enumerate(self.runs) if matches}
        lineups = []
        for index, learners, member in self.sample_matches(matches):
            if (key := get_member_key(member)) not in player_indices:
                player_indices[key] = len(self.players)
                self.players.append(self.read_partner(self.runs[index], member))
            lineups.append(self.make_lineup(index, learners, player_indices[key]))
        return lineups, len(matches)

    def read_partner(self, run: SavedRun, member: PoolMember) -> SavedRun:
        """Read `member` from where `run` last found it or, if that is gone, from the same run among `self.runs`."""
        directory = Path(member["run"])
        if not directory.is_dir():
            directory = next((each.run_directory for each in self.runs if each.identity == member["identity"]), directory)
        try:
            return replace(read_member(member, directory), env_overrides=run.env_overrides)
        except Stop as stop:
            raise Stop(
                f"a partner that {run.run_directory} trained with cannot be read ({stop}); "
                "if its pool has moved, name that too, or give --cross-play to play without it"
            ) from stop


def format_lineup(lineup: Sequence[int]) -> str:
    return "-".join(map(str, lineup))
