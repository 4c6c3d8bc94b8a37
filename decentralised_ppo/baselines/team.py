"""The base class of a baseline's team: set-up, rollouts and checkpoints. A family adds its networks and `learn`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from decentralised_ppo import gru
from decentralised_ppo.baselines.networks import GRU, TeamSpec
from decentralised_ppo.baselines.play import MIN_STD, ObservationBuilder, Players, Rollout
from decentralised_ppo.baselines.random_play import RandomPlay, collect_random_play
from decentralised_ppo.baselines.rivalry import RivalryDetector
from decentralised_ppo.baselines.turns import TurnObservationBuilder
from decentralised_ppo.errors import Stop
from decentralised_ppo.games import Games, Step, game_seeds
from decentralised_ppo.policies.probe import make_team_probe
from decentralised_ppo.storage.run_directory import RunDirectory
from decentralised_ppo.training import Hardware, Outcomes, gumbel, masked
from decentralised_ppo.training.flags import MAX_ROLLOUT_BYTES
from decentralised_ppo.training.learner import Learner, Occasion

Figures = dict[str, Tensor]  # metrics by name: each [A], or a scalar for the whole team
KERNEL_CHECK_STEPS = 10


def resolve_env_flags(args: Any, step: Step, num_actions: Sequence[int]) -> None:
    """Fill in the flags whose defaults depend on the environment. `args` changes in place: the script holds it too."""
    same_spaces = len({(frame.shape, count) for frame, count in zip(step.frames, num_actions)}) == 1
    if args.share_parameters and not same_spaces:
        raise Stop(f"--share-parameters needs agents with like observations and actions, and those of {args.env_id} differ")
    if args.share_parameters is None:
        args.share_parameters = same_spaces
    if args.agent_indicator is None:
        args.agent_indicator = args.share_parameters and args.base_env_id not in ("simple_reference", "space_invaders")
    if args.global_state and step.state is None:
        raise Stop(f"--global-state needs a state() of at most 16,384 values, and {args.env_id} has none; leave it out")
    if args.global_state is None:
        args.global_state = step.state is not None


class BaselineTeam(Learner):
    """A team of agents, with the environments that it trains in."""

    greedy = False  # True if the policy outputs Q-values to maximise, False if it outputs logits to sample
    check_rewards: Callable[[Tensor, Tensor], None] | None = None  # called with each rollout's rewards and episode ends

    def __init__(self, args: Any, envs: Games, hardware: Hardware) -> None:
        torch.set_num_threads(hardware.threads.count)
        self.args, self.games, self.hardware, self.device = args, envs, hardware, hardware.device
        self.step = self.games.reset(game_seeds(args.seed, args.num_envs)).to(self.device)
        resolve_env_flags(args, self.step, self.games.num_actions)
        self.generator = torch.Generator().manual_seed(args.seed)  # on the CPU, so that a run can change device
        self.sight, self.spec = self.make_sight_and_spec(args, self.step, envs.num_actions, self.generator, hardware.dtype)
        self.policy = self.speed_up(self.make_policy(args, self.spec))
        self.players = Players(self.policy, self.sight, self.step)
        self.check_size("a rollout", args.batch_size, self.policy.memory, "--num-envs, --num-steps")
        self.networks = nn.ModuleDict({"policy": self.policy, "sight": self.sight})  # saved in checkpoints
        self.optimizers: list[torch.optim.Optimizer] = []
        self.timestep = self.gradient_steps = 0
        if args.standardise_obs:
            self.sight.fit_statistics(self.random_play.frames, self.spec.shared)
        if args.global_state:
            self.register_state_statistics()
        if getattr(args, "centre_values", False):
            self.random_value = self.random_play.estimate_value(args.gamma)  # [A]
        self.build()
        vars(self).pop("random_play", None)  # or every checkpoint would hold its frames

    # ------------------------------------------- Methods that a family defines -------------------------------------------

    @staticmethod
    def recalls(args: Any) -> str:
        """Name the action features in an agent's input; see `ObservationBuilder`."""
        return ""

    @staticmethod
    def make_policy(args: Any, spec: TeamSpec) -> Any:
        """Construct the network that acts. It is the only one that evaluation constructs."""
        raise NotImplementedError

    def build(self) -> None:
        """Construct the other networks and the optimisers, through `add` and `optimise`."""
        raise NotImplementedError

    def epsilon(self) -> float:
        """Return the probability of a random action in this rollout."""
        return 0.0

    def learn(self, steps: Rollout) -> Figures:
        """Train on a rollout, and return the metrics to log."""
        raise NotImplementedError

    # ----------------------------------------------------- Setting up -----------------------------------------------------

    @classmethod
    def make_sight_and_spec(
        cls, args: Any, step: Step, num_actions: Sequence[int], generator: Any, dtype: torch.dtype
    ) -> tuple[ObservationBuilder, TeamSpec]:
        builder_type = TurnObservationBuilder if args.adapter_rules == 2 else ObservationBuilder  # no agent waits under rules 1
        sight = builder_type(args, step, num_actions, cls.recalls(args))
        return sight, TeamSpec(len(num_actions), sight.input_size, max(num_actions), args.share_parameters, generator, dtype)

    @classmethod
    def load_players(cls, args: Any, networks: dict[str, Tensor], step: Step, num_actions: Sequence[int]) -> Players:
        """Load the policy in a checkpoint's `networks`, on the CPU in float32."""
        sight, spec = cls.make_sight_and_spec(args, step, num_actions, torch.Generator(), torch.float32)
        policy = cls.make_policy(args, spec).requires_grad_(False)
        nn.ModuleDict({"policy": policy, "sight": sight}).load_state_dict(select_policy_weights(networks))
        return Players(policy, sight, step)

    @property
    def global_state_size(self) -> int:
        return self.step.state.shape[1] if self.args.global_state else 0

    def register_state_statistics(self) -> None:
        """Add the mean and standard deviation of the global state to `networks`: 0 and 1 without --standardise-obs."""
        mean, std = torch.zeros_like(self.step.state[0]), torch.ones_like(self.step.state[0])
        if self.args.standardise_obs:
            std, mean = torch.std_mean(self.random_play.global_states, (0, 1))
        self.networks.register_buffer("state_mean", mean)
        self.networks.register_buffer("state_std", std.clamp(min=MIN_STD))

    def speed_up(self, network: Any) -> Any:
        """Move `network` to the device, and enable the kernel for each GRU in it."""
        for module in network.to(self.device).modules():
            if isinstance(module, GRU):
                self.hardware.speed_up(module, KERNEL_CHECK_STEPS)
        return network

    def add(self, name: str, network: Any) -> Any:
        """Move `network` to the device, and register it for checkpoints under `name`."""
        self.networks[name] = self.speed_up(network)
        return network

    def optimise(self, kind: Callable[..., Any], *networks: nn.Module, **options: Any) -> Any:
        """Construct an optimiser of class `kind` over `networks`, and register it for checkpoints."""
        self.optimizers.append(kind([weight for network in networks for weight in network.parameters()], **options))
        return self.optimizers[-1]

    def get_learning_rate(self) -> float:
        """Return the rate to log. That is the first optimiser's, since a scheduler changes it and not `args`."""
        return float(self.optimizers[0].param_groups[0]["lr"]) if self.optimizers else self.args.learning_rate

    def total(self, losses: Tensor) -> Tensor:
        """Reduce the agents' `losses` [A] to a scalar. Each network gets the gradient of the mean over its own samples."""
        return losses.mean() if self.spec.shared else losses.sum()

    def check_size(self, what: str, timesteps: int, memory: int, flags: str) -> None:
        """Raise `Stop` if `timesteps` rows of a Rollout, each with `memory` floats of hidden state, are too large."""
        agent_size = 8 * self.spec.inputs + 2 * self.spec.actions + 15 + 4 * memory
        size = timesteps * (self.spec.agents * agent_size + 8 * self.global_state_size)
        if size > MAX_ROLLOUT_BYTES:
            advice = f"lower {flags} or --frame-stack" + (", or give --global-state False" if self.args.global_state else "")
            raise Stop(f"{what} would take {size / 2**30:.1f} GiB, and the limit is {MAX_ROLLOUT_BYTES // 2**30}; {advice}")

    @cached_property
    def random_play(self) -> RandomPlay:
        """A sample of random play, collected on first use. The environments are then reset to their initial seeds."""
        sample = collect_random_play(self.args, self.games, self.sight, self.step)
        self.step = self.games.reset(game_seeds(self.args.seed, self.args.num_envs)).to(self.device)
        return sample

    def need_cooperation(self) -> None:
        """Raise `Stop` if two agents are rivals in random play, and from `run_update` if they ever become rivals."""
        args = self.args
        detector = RivalryDetector(args.algorithm, args.env_id, self.games.agents)
        detector.add_steps(self.random_play.rewards, self.random_play.done)
        if not args.allow_rivalry:
            detector.check_window("random play")
        # A method and not its object, since a checkpoint need not have an attribute that is a method.
        self.check_rewards = RivalryDetector(args.algorithm, args.env_id, self.games.agents).check_rollout

    def centred(self, steps: Rollout) -> Rollout:
        """Return `steps` with rewards shifted so that every Q-value falls by `random_value`.

        Otherwise Q-values start at 0 and converge slowly to their true level, which is −110 in Simple Reference. Until then,
        the greedy action is the one with the fewest samples.
        """
        if not self.args.centre_values:
            return steps
        return steps._replace(rewards=steps.rewards - self.random_value * (1 - self.args.gamma * steps.alive) * steps.present)

    # ------------------------------------------------------- Playing -------------------------------------------------------

    def noise(self, *shape: int) -> Tensor:
        return gumbel(shape, self.generator).to(self.device)

    @torch.no_grad()
    def rollout(self) -> tuple[Rollout, Outcomes]:
        """Collect T steps. Returns the rollout, and the rewards and episode ends to log."""
        args, players, sight, rows, truncations = self.args, self.players, self.sight, [], []
        global_states, shaping = [], []
        noise = self.noise(args.num_steps, args.num_envs, self.spec.agents, self.spec.actions)
        exploring = (torch.rand(*noise.shape[:-1], 1, generator=self.generator) < self.epsilon()).to(self.device)
        with gru.frozen([self.policy] if players.runs_only_package_code() else []):
            for t in range(args.num_steps):
                outputs, masks, state = players.observe(self.step)
                action_scores = torch.where(
                    exploring[t], masked(noise[t], masks), outputs if self.greedy else outputs + noise[t]
                )
                players.actions, present = action_scores.argmax(-1), sight.get_present(self.step)
                previous_state = self.step.state
                self.step = step = self.games.step(players.actions).to(self.device)
                rows.append((players.obs, masks, players.actions, present, state, step.score, sight.keep(step), step.done))
                if step.last_frames:
                    truncations.append((t, step.cut, sight.stack_agents(step.last_frames)))
                if step.shaping is not None:
                    shaping.append((t, step.shaping))
                if args.global_state:
                    global_states.append(torch.stack([previous_state, get_next_state(step)]))

        obs, masks, actions, present, states, scores, keep, done = map(torch.stack, zip(*rows))
        rewards, alive = args.compute_rewards(scores).clone(), keep.clone()
        for t, shaped_rewards in shaping:
            rewards[t] += shaped_rewards
        last_obs = sight.build_obs(obs[-1], actions[-1], sight.stack_agents(step.frames), keep[-1], step.present)
        next_obs = torch.cat([obs[1:], last_obs[None]]) * keep[..., None]
        for t, cut, frames in truncations:
            alive[t] |= cut
            next_obs[t] += sight.build_obs(obs[t], actions[t], frames, cut, cut) * cut[..., None]
        next_masks = torch.where(keep[..., None], torch.cat([masks[1:], sight.get_masks(step)[None]]), sight.legal_actions)
        state_pair = self.stack_states(global_states) if global_states else (obs[..., :0],) * 2
        steps = Rollout(obs, masks, actions, rewards, present, keep, alive, next_obs, next_masks, states, *state_pair)
        return steps, Outcomes(rewards, scores, done)

    def stack_states(self, pairs: list[Tensor]) -> tuple[Tensor, ...]:
        """Standardise the global states [2, B, S] before and after each step. Returns two tensors [T, B, 1, S]."""
        mean, std = map(self.networks.get_buffer, ("state_mean", "state_std"))
        return ((torch.stack(pairs, 1) - mean) / std)[..., None, :].unbind()

    def run_update(self, update: int) -> tuple[Outcomes, list[dict[str, float]]]:
        """Collect one rollout and train on it. Returns its outcomes, and each agent's metrics."""
        self.timestep = update * self.args.batch_size
        with torch.no_grad():
            steps, outcomes = self.rollout()
        if self.check_rewards and not self.args.allow_rivalry:
            self.check_rewards(self.args.compute_rewards(outcomes.scores), outcomes.done)
        metrics = self.learn(steps)
        values = torch.stack([metric.detach().expand(self.spec.agents) for metric in metrics.values()], 1)  # [A, metrics]
        return outcomes, [dict(zip(metrics, agent_values)) for agent_values in values.tolist()]

    def find_non_finite(self, metrics: Sequence[dict[str, float]]) -> str | None:
        """Check only the weights, since the metrics are NaN in an update without a gradient step."""
        return None if nn.utils.get_total_norm(self.networks.parameters(), foreach=True).isfinite() else "weights"

    # ------------------------------------------------- Saving and resuming -------------------------------------------------

    def snapshot(self) -> dict[str, Any]:
        networks = select_policy_weights(self.networks.state_dict())
        return {"networks": networks, "probe": make_team_probe(self, networks, self.step, self.games.num_actions)}

    def state(self, occasion: Occasion) -> dict[str, Any]:
        return self.snapshot() | {
            "networks": self.networks.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "gradient_steps": self.gradient_steps,
            "generator": self.generator.get_state(),
            "players": {name: getattr(self.players, name) for name in ("obs", "state", "actions")},
        }

    def restore(self, checkpoint: dict[str, Any]) -> str | None:
        self.networks.load_state_dict(checkpoint["networks"])
        if not checkpoint.get("objects"):  # otherwise `Run` has restored the optimisers, keeping references to their groups
            for optimizer, saved in zip(self.optimizers, checkpoint["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
        self.gradient_steps = checkpoint["gradient_steps"]
        self.generator.set_state(checkpoint["generator"])
        self.restore_players(checkpoint)
        return None

    def restore_players(self, checkpoint: dict[str, Any]) -> None:
        vars(self.players).update({name: saved.to(self.device) for name, saved in checkpoint["players"].items()})

    def save_large_state(self, run_directory: RunDirectory) -> None:
        """After the process's last checkpoint, save or remove state that is too large for a checkpoint."""

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        if (had_state := "state_mean" in checkpoint["networks"]) != self.args.global_state:
            raise Stop(f"--init-from {self.args.init_from} was trained with --global-state {had_state}; pass that too")
        self.networks.load_state_dict(checkpoint["networks"])


def get_next_state(step: Step) -> Tensor:
    """Return the global state [B, S] that the last actions led to, which after a truncation precedes the reset."""
    return step.state if step.last_state is None else torch.where(step.cut.any(1, keepdim=True), step.last_state, step.state)


def select_policy_weights(networks: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight for name, weight in networks.items() if name.startswith(("policy.", "sight."))}


def linear(start: float, end: float, share: float) -> float:
    """Interpolate from `start` to `end`, which is reached once `share` is 1."""
    return start + (end - start) * min(share, 1)
