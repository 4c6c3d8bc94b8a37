"""The plain port: independent recurrent PPO, ported from CleanRL's `ppo_atari_lstm.py` in the ordinary way.

One `nn.GRU` call per step, backpropagation through the whole rollout, float32. As in CleanRL, a time limit ends an episode
with no bootstrap. Run it with `python -m benchmarks.plain_port`.
"""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical

from benchmarks import common
from benchmarks.plain_envs import make_vector_env
from decentralised_ppo.common.cpu_count import count_usable_cores


@dataclass
class Args(common.RunArgs):
    env_id: str = "simple_spread"
    """space_invaders, boxing, pong, cooperative_pong, or an mpe2 environment whose agents have equal spaces"""
    workers: int = field(default_factory=count_usable_cores)
    """processes that step the environments; 1 steps them in this one"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_envs % common.NUM_MINIBATCHES:
            raise SystemExit(f"error: the plain port needs --num-envs to be a multiple of {common.NUM_MINIBATCHES}")
        if self.workers < 1:
            raise SystemExit("error: --workers must be at least 1")


def initialise_weights(module: nn.Module, gain: float) -> nn.Module:
    for name, parameter in module.named_parameters():
        if "bias" in name:
            nn.init.zeros_(parameter)
        else:
            nn.init.orthogonal_(parameter, gain)
    return module


class Network(nn.Module):
    def __init__(self, obs_shape: tuple[int, ...], size: int, outputs: int, head_gain: float) -> None:
        super().__init__()
        self.encoder = None
        if len(obs_shape) == 3:
            layers = nn.Sequential(
                *(nn.Conv2d(obs_shape[-1], 32, 8, stride=4), nn.ReLU()),
                *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
                *(nn.Conv2d(64, 64, 3, stride=1), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
            )
            self.encoder = initialise_weights(layers, 2**0.5)
        self.gru = initialise_weights(nn.GRU(obs_shape[0] if self.encoder is None else 512, size), 1.0)
        self.head = initialise_weights(nn.Linear(size, outputs), head_gain)

    def forward(self, obs: Tensor, episode_start: Tensor, hidden_state: Tensor) -> tuple[Tensor, Tensor]:
        """obs [steps, envs, ...]; episode_start [steps, envs] is 1 at an episode's first obs; hidden_state [1, envs, size]."""
        inputs = obs / 255.0 if obs.dtype == torch.uint8 else obs
        if self.encoder is not None:
            inputs = self.encoder(inputs.flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, episode_start.shape)
        outputs = []
        for step_inputs, nonterminal in zip(inputs, 1.0 - episode_start):
            output, hidden_state = self.gru(step_inputs.unsqueeze(0), nonterminal.view(1, -1, 1) * hidden_state)
            outputs.append(output)
        return self.head(torch.cat(outputs).tanh()), hidden_state


class Agent(nn.Module):
    """One agent's networks, optimiser and rollout buffer."""

    def __init__(self, args: Args, obs: Tensor, num_actions: int) -> None:
        """`obs` [envs, ...] is an example, which gives the shape, the type and the device."""
        super().__init__()
        self.actor = Network(obs.shape[1:], args.actor_size, num_actions, 0.01).to(obs.device)
        self.critic = Network(obs.shape[1:], args.critic_size, 1, 1.0).to(obs.device)
        self.optimiser = torch.optim.Adam(self.parameters(), lr=common.LEARNING_RATE, eps=common.ADAM_EPS)
        self.actor_hidden_state = torch.zeros(1, args.num_envs, args.actor_size, device=obs.device)
        self.critic_hidden_state = torch.zeros(1, args.num_envs, args.critic_size, device=obs.device)
        self.obs = obs.new_zeros(args.num_steps, *obs.shape)
        self.actions = torch.zeros(args.num_steps, args.num_envs, dtype=torch.long, device=obs.device)
        self.episode_start, self.logprobs, self.values, self.rewards = torch.zeros(4, *self.actions.shape, device=obs.device)

    @torch.no_grad()
    def act(self, step: int, obs: Tensor, episode_start: Tensor) -> Tensor:
        if step == 0:
            self.initial_hidden_states = self.actor_hidden_state, self.critic_hidden_state
        logits, self.actor_hidden_state = self.actor(obs[None], episode_start[None], self.actor_hidden_state)
        value, self.critic_hidden_state = self.critic(obs[None], episode_start[None], self.critic_hidden_state)
        policy = Categorical(logits=logits[0])
        action = policy.sample()
        self.obs[step], self.episode_start[step], self.actions[step] = obs, episode_start, action
        self.logprobs[step], self.values[step] = policy.log_prob(action), value.flatten()
        return action

    @torch.no_grad()
    def compute_advantages(self, next_obs: Tensor, next_episode_start: Tensor) -> Tensor:
        next_value = self.critic(next_obs[None], next_episode_start[None], self.critic_hidden_state)[0].flatten()
        advantages, next_advantage = torch.zeros_like(self.rewards), torch.zeros_like(next_value)
        for step in reversed(range(len(advantages))):
            discount = common.GAMMA * (1.0 - next_episode_start)
            delta = self.rewards[step] + discount * next_value - self.values[step]
            advantages[step] = next_advantage = delta + discount * common.GAE_LAMBDA * next_advantage
            next_value, next_episode_start = self.values[step], self.episode_start[step]
        return advantages

    def evaluate_rollout(self, env_indices: Tensor) -> tuple[Categorical, Tensor]:
        """Return the current policy and values on the stored rollout of `env_indices`."""
        obs, episode_start = self.obs[:, env_indices], self.episode_start[:, env_indices]
        logits, _ = self.actor(obs, episode_start, self.initial_hidden_states[0][:, env_indices])
        values, _ = self.critic(obs, episode_start, self.initial_hidden_states[1][:, env_indices])
        return Categorical(logits=logits), values.squeeze(-1)

    def compute_loss(self, env_indices: Tensor, advantages: Tensor) -> Tensor:
        policy, values = self.evaluate_rollout(env_indices)
        old_values, clip = self.values[:, env_indices], common.CLIP_COEF
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = (policy.log_prob(self.actions[:, env_indices]) - self.logprobs[:, env_indices]).exp()
        policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)).mean()
        clipped_values = old_values + (values - old_values).clamp(-clip, clip)
        value_loss = 0.5 * torch.max((values - returns) ** 2, (clipped_values - returns) ** 2).mean()
        return policy_loss - common.ENT_COEF * policy.entropy().mean() + common.VF_COEF * value_loss

    def learn(self, next_obs: Tensor, next_episode_start: Tensor, learning_rate: float) -> None:
        self.optimiser.param_groups[0]["lr"] = learning_rate
        advantages = self.compute_advantages(next_obs, next_episode_start)
        for _ in range(common.UPDATE_EPOCHS):
            for env_indices in torch.randperm(len(next_obs), device=next_obs.device).chunk(common.NUM_MINIBATCHES):
                self.optimiser.zero_grad()
                self.compute_loss(env_indices, advantages[:, env_indices]).backward()
                nn.utils.clip_grad_norm_(self.parameters(), common.MAX_GRAD_NORM)
                self.optimiser.step()


def train(args: Args, envs: Any) -> None:
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    torch.manual_seed(args.seed)

    def group_by_agent(rows: np.ndarray) -> Tensor:
        """Convert [envs × agents, ...] on the host to [agents, envs, ...] on the device."""
        return torch.as_tensor(rows, device=device).unflatten(0, (args.num_envs, -1)).transpose(0, 1)

    obs = group_by_agent(envs.reset()[0])
    episode_start = torch.ones(obs.shape[:2], device=device)
    agents = [Agent(args, agent_obs, int(envs.action_space.n)) for agent_obs in obs]
    log = common.RunLogger(args.run_dir, torch.cuda.get_device_name() if device.type == "cuda" else "cpu", "float32")
    running_returns = np.zeros(args.num_envs)
    for update in range(args.num_updates):
        team_returns: list[float] = []
        for step in range(args.num_steps):
            actions = torch.stack([agent.act(step, *inputs) for agent, *inputs in zip(agents, obs, episode_start)], dim=1)
            next_obs, rewards, terminated, truncated, _ = envs.step(actions.flatten().cpu().numpy())
            done = np.logical_or(terminated, truncated)  # SuperSuit's flags are uint8 in one process and bool with workers
            obs, episode_start = group_by_agent(next_obs), group_by_agent(done).float()
            for agent, reward in zip(agents, group_by_agent(rewards)):
                agent.rewards[step] = reward
            running_returns += rewards.reshape(args.num_envs, -1).sum(axis=1)
            ended = done[:: len(agents)]
            team_returns.extend(running_returns[ended])
            running_returns[ended] = 0
        for agent, agent_obs, agent_episode_start in zip(agents, obs, episode_start):
            agent.learn(agent_obs, agent_episode_start, common.LEARNING_RATE * (1 - update / args.num_updates))
        if device.type == "cuda":
            torch.cuda.synchronize()  # or the clock would stop while the GPU still works
        log.record_update((update + 1) * args.batch_size, float(np.mean(team_returns)) if team_returns else np.nan)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    try:
        envs = make_vector_env(args.env_id, args.num_envs, args.seed, args.workers)  # forks, so it precedes torch's threads
    except ValueError as error:
        raise SystemExit(f"error: --env-id: {error}") from None
    torch.set_num_threads(count_usable_cores())
    with closing(envs):
        train(args, envs)


if __name__ == "__main__":
    main()
