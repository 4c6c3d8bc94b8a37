"""A slow, obvious version of one agent's update, on nn.GRU and nn.Conv2d. It shares no code with the training scripts."""

import math

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.gru = nn.GRU(network.input.weight.shape[1], network.recurrent.weight.shape[1])
        self.head = nn.Linear(network.recurrent.weight.shape[1], len(network.head.bias))
        self.encoder = nn.Flatten()
        pairs = [
            *zip(
                self.gru.parameters(),
                [network.input.weight, network.recurrent.weight, network.input.bias, network.recurrent.bias],
            )
        ]
        pairs += zip(self.head.parameters(), network.head.parameters())
        if hasattr(network.encoder, "weights"):
            convs, linear = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)], nn.Linear(3136, 512)
            layers = [layer for conv in convs for layer in (conv, nn.ReLU())]
            self.encoder = nn.Sequential(*layers, ChannelsLast(), nn.Flatten(), linear, nn.ReLU())
            for conv, weight, bias in zip(convs, network.encoder.weights, network.encoder.biases):
                pairs += [(conv.weight, weight), (conv.bias, bias)]
            pairs += zip(linear.parameters(), network.encoder.linear.parameters())
        self.pairs = pairs  # (this network's parameter, the script's)
        for parameter, script_parameter in pairs:
            parameter.data = script_parameter.detach().cpu().clone()

    def forward(self, obs, state):
        """One step of one environment."""
        obs = obs / 255 if obs.dtype == torch.uint8 else obs
        _, state = self.gru(self.encoder(obs[None]), state[None])
        return self.head(state[0].tanh()), state[0]


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


def compute_probabilities(logits, mask, action):
    """Probabilities of the allowed actions, and that of the one taken."""
    p = logits[mask].softmax(0)
    return p, p[mask[:action].sum()]


def xi_zeta(args, seat, p, p_d):
    entropy = -(p * p.log()).sum()
    match args.regulariser[seat]:
        case "base":
            return torch.tensor(0.0)
        case "shannon":
            measure = entropy
        case "ade" | "ade_neg":
            measure = -(p_d.log() + 1) / entropy.clamp(min=1e-6)
        case "reco" | "reco_neg":
            measure = (p**2).sum() / p_d
    return args.xi[seat] * (measure.clamp(-args.kappa[seat], args.kappa[seat]) + args.base_zeta)


def compute_next_omega(args, seat, omega, carry, increment):
    if args.reading == 1:
        return omega + increment
    return carry + increment if args.regulariser[seat].startswith("reco") else -carry - increment


class Learner:
    """Starts from a copy of an agent's weights, and takes only the environment's outputs and the actions from its buffer."""

    def __init__(self, agent):
        self.args, self.seat = agent.args, agent.seat.number
        self.actor, self.critic = Network(agent.actor), Network(agent.critic)
        self.pairs = self.actor.pairs + self.critic.pairs
        self.optimizer = torch.optim.Adam([parameter for parameter, _ in self.pairs], self.args.learning_rate, eps=1e-5)
        self.hidden_states = [
            (torch.zeros(self.actor.gru.hidden_size), torch.zeros(self.critic.gru.hidden_size))
        ] * self.args.num_envs
        self.carry = 0.0

    @torch.no_grad()
    def read(self, buffer):
        args, self.samples = self.args, {}
        last_frames = {(int(t), int(n)): frame for t, n, frame in zip(*buffer.cuts or [])}
        for n in range(args.num_envs):
            omega, (actor_state, critic_state) = self.carry, self.hidden_states[n]
            for t in range(args.num_steps):
                sample = {"states": (actor_state, critic_state), "present": buffer.present[t, n]}
                sample["keep"] = bool(buffer.keep[t + 1, n])
                sample |= {"obs": buffer.obs[t, n], "mask": buffer.masks[t, n], "action": buffer.actions[t, n]}
                logits, actor_state = self.actor(sample["obs"], actor_state)
                value, critic_state = self.critic(sample["obs"], critic_state)
                p, p_d = compute_probabilities(logits, sample["mask"], sample["action"])
                increment = xi_zeta(args, self.seat, p, p_d) if sample["present"] and len(p) > 1 else 0
                omega = compute_next_omega(args, self.seat, omega, self.carry, increment)
                sample["stored"] = p_d.log() + (min(max(omega, -20), 20) if args.shift_logprobs else 0)
                if sample["keep"]:
                    next_value = self.critic(buffer.obs[t + 1, n], critic_state)[0]
                elif (t, n) in last_frames:
                    next_value = self.critic(torch.cat([sample["obs"][1:], last_frames[t, n][None]]), critic_state)[0]
                else:
                    next_value = 0
                sample["value"], sample["delta"] = value[0], (buffer.rewards[t, n] + args.gamma * next_value - value)[0]
                if not sample["keep"]:
                    actor_state, critic_state = actor_state * 0, critic_state * 0
                self.samples[t, n] = sample
            self.hidden_states[n], advantage = (actor_state, critic_state), 0
            for t in reversed(range(args.num_steps)):
                sample = self.samples[t, n]
                advantage = sample["advantage"] = sample["delta"] + args.gamma * args.gae_lambda * sample["keep"] * advantage
                advantage = advantage * sample["present"]

    def minibatch(self, chunks):
        """Takes one optimiser step. Returns the losses and the norms, and leaves the clipped gradients in place."""
        args, rows = self.args, []
        for chunk in chunks.tolist():
            start, n = chunk // args.num_envs * args.bptt_steps, chunk % args.num_envs
            actor_state, critic_state = self.samples[start, n]["states"]
            for t in range(start, start + args.bptt_steps):
                sample = self.samples[t, n]
                logits, actor_state = self.actor(sample["obs"], actor_state)
                value, critic_state = self.critic(sample["obs"], critic_state)
                if sample["present"]:
                    p, p_d = compute_probabilities(logits, sample["mask"], sample["action"])
                    terms = [(p_d.log() - sample["stored"]).exp(), -(p * p.log()).sum(), xi_zeta(args, self.seat, p, p_d)]
                    rows.append(torch.stack([*terms, value[0], sample["value"], sample["advantage"], torch.tensor(len(p))]))
                if not sample["keep"]:
                    actor_state, critic_state = actor_state * 0, critic_state * 0
        ratio, entropy, regulariser, value, old_value, advantage, choices = torch.stack(rows, 1)
        target = advantage + old_value
        ratio, entropy, regulariser, advantage = (each[choices > 1] for each in (ratio, entropy, regulariser, advantage))
        if args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy_loss = -torch.min(advantage * ratio, advantage * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)).mean()
        clipped_value = old_value + (value - old_value).clamp(-args.clip_coef, args.clip_coef) if args.clip_vloss else value
        value_loss = 0.5 * torch.max((value - target) ** 2, (clipped_value - target) ** 2).mean()
        regulariser_loss = regulariser.mean() if args.entropy_loss else torch.tensor(0.0)
        if args.entropy_loss and args.reading == 2 and args.regulariser[self.seat].startswith("ade"):
            regulariser_loss = args.xi[self.seat] * (1 + entropy.log() - entropy.log().detach()).mean()
        self.optimizer.zero_grad()
        (policy_loss - args.ent_coef * entropy.mean() + args.vf_coef * value_loss + regulariser_loss).backward()
        metrics = {
            "entropy": entropy.mean(),
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "regulariser_loss": regulariser_loss,
        }
        for name, network in (("actor", self.actor), ("critic", self.critic)):
            metrics[f"{name}_grad_norm"] = torch.tensor(math.hypot(*(p.grad.norm() for p in network.parameters())))
        nn.utils.clip_grad_norm_([parameter for parameter, _ in self.pairs], args.max_grad_norm)
        self.optimizer.step()
        self.carry = regulariser.mean().item() if args.carry_omega else 0.0
        return {name: metric.item() for name, metric in metrics.items()}
