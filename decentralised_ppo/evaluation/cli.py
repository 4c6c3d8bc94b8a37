"""The evaluation command: plan the matches, play them, and write the results."""

import io
import json
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from decentralised_ppo.common.cpu_count import get_default_thread_count
from decentralised_ppo.common.progress_bar import tqdm
from decentralised_ppo.errors import command, logger
from decentralised_ppo.evaluation.flags import Args, parse_args
from decentralised_ppo.evaluation.lineups import MatchPlan, format_lineup
from decentralised_ppo.evaluation.match_runner import MatchRunner
from decentralised_ppo.evaluation.output import add_tags, check_output_path, make_result_path, write_new_file
from decentralised_ppo.evaluation.results import RANDOM_PLAYER, format_results, summarise_episodes
from decentralised_ppo.evaluation.run_selection import find_playable_runs, group_by_env
from decentralised_ppo.evaluation.video import open_video_recorder
from decentralised_ppo.games import Games, make_games
from decentralised_ppo.policies.loader import Loader
from decentralised_ppo.policies.saved_run import SavedRun, compute_current_env_hash, describe_env_change


class Evaluation:
    """The matches among the runs of one environment. `tag` distinguishes its file names from other environments'."""

    def __init__(self, runs: Sequence[SavedRun], args: Args, loader: Loader, tag: str) -> None:
        self.runs, self.args, self.loader, self.agents = runs, args, loader, runs[0].config["agents"]
        episodes_per_env = math.ceil(args.episodes / args.num_envs)
        self.spec = runs[0].make_env_spec(
            num_envs=math.ceil(args.episodes / episodes_per_env),  # the minimum that keeps `episodes_per_env`
            threads=args.threads or get_default_thread_count(),
            rom_path=args.rom_path,
        )
        plan = MatchPlan(runs, args)
        self.players, self.lineups = plan.players, plan.lineups
        self.result_path = make_result_path(args.out, self.spec.env_id, tag)
        check_output_path("--out", self.result_path)
        names = [format_lineup(lineup) if len(self.lineups) > 1 else "" for lineup in self.lineups]
        self.video_paths = [add_tags(args.video, tag, name) for name in names] if args.video else []
        for path in self.video_paths:
            check_output_path("--video", path)

    def make_runner(self, envs: Games, num_envs: int) -> MatchRunner:
        """This loads every run's agents, so that an unplayable run fails before any match starts."""
        spec = replace(self.spec, num_envs=num_envs)
        runner = MatchRunner(spec, envs, self.runs[0].settings["clip_rewards"], self.args, self.loader)
        for run in filter(None, self.players):
            runner.load_agents(run)
        return runner

    def check_runs(self) -> None:
        with closing(make_games(replace(self.spec, num_envs=1))) as envs:
            self.make_runner(envs, 1)

    def play_matches(self, runner: MatchRunner) -> dict[str, Any]:
        """Return the content of the evaluation file."""
        args, matches = self.args, []
        with tqdm(total=len(self.lineups) * args.episodes, unit=" episodes", leave=False, disable=None) as progress_bar:
            for lineup in self.lineups:
                episodes = []
                for episode in runner.play_match([self.players[index] for index in lineup], args.episodes):
                    episodes.append(episode)
                    progress_bar.update()
                matches.append({"seats": lineup, **summarise_episodes(episodes, self.agents)})
        return {
            "format": 1,
            "kind": "evaluation",
            "env_id": self.spec.env_id,
            "env_kwargs": self.spec.env_kwargs,
            "env_overrides": args.env_kwargs,
            "game_hash": compute_current_env_hash(self.spec.env_id, runner.envs.data_files),
            "agents": self.agents,
            "actions": args.actions,
            "seed": args.seed,
            "num_envs": self.spec.num_envs,
            "random_steps": runner.random_steps,
            "clip_rewards": runner.clip_rewards,
            "intervals": "95%, over episodes of fixed agents, not over training seeds",
            "players": [run.describe_player() if run else RANDOM_PLAYER for run in self.players],
            "matches": matches,
        }

    def evaluate_runs(self) -> None:
        torch.set_num_threads(self.spec.threads if self.spec.pixels else 1)  # small matmuls gain nothing from threads
        with ExitStack() as stack:
            envs = stack.enter_context(closing(make_games(self.spec)))
            runner = self.make_runner(envs, self.spec.num_envs)
            # A variant may read other data files than training did.
            if not self.args.env_kwargs and (warning := describe_env_change(self.runs, envs.data_files)):
                logger.warning(f"warning: {warning}")
            if self.video_paths:  # opened first, so that an environment that cannot render fails early
                recorder = stack.enter_context(open_video_recorder(runner))
            result = self.play_matches(runner)
            write_new_file(self.result_path, io.BytesIO(json.dumps(result, indent=2).encode() + b"\n"))
            print(f"{format_results(result)}\nWrote {self.result_path}", flush=True)
            for lineup, path in zip(self.lineups, self.video_paths):
                episode = recorder.record_episode([self.players[index] for index in lineup], path)
                print(f"Wrote {path}: {episode.length:,} steps, scores {', '.join(f'{x:.2f}' for x in episode.scores)}")


@command
def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(sys.argv[1:] if argv is None else argv)
    loader = Loader(args.script, args.trust_scripts)
    runs = [replace(run, env_overrides=args.env_kwargs) for run in find_playable_runs(args.runs, args.snapshots)]
    groups = group_by_env(runs, args.cross_play)
    tags = [f"game{number}" if len(groups) > 1 else "" for number in range(1, len(groups) + 1)]
    evaluations = [Evaluation(group, args, loader, tag) for group, tag in zip(groups, tags)]
    for evaluation in evaluations[1:]:  # all are checked before any plays; the first is checked as it starts
        evaluation.check_runs()
    for evaluation in evaluations:
        evaluation.evaluate_runs()
    return 0
