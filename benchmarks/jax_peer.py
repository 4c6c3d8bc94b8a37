"""The JAX peer: independent recurrent PPO on Simple Spread, the JaxMARL way.

The environments, the rollout and every epoch of an update are scans inside one compiled function; the host only logs between
updates. Run it with `python -m benchmarks.jax_peer`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from jax import Array

from benchmarks import common, jax_spread
from benchmarks.jax_normalisation import RunningMeanStd, make_running_stats, normalise_obs, update_running_stats
from decentralised_ppo.common.cache import CACHE_HOME


@dataclass
class Args(common.RunArgs):
    env_id: Literal["simple_spread", "simple_spread_v2"] = "simple_spread"
    """the environment"""
    recipe: Literal["source", "tuned"] = "source"
    """a set of defaults for the flags from here to --bptt-steps, which all mean what they do in our scripts"""
    clip_rewards: bool = True
    frame_stack: int = common.FRAME_STACK
    learning_rate: float = common.LEARNING_RATE
    gamma: float = common.GAMMA
    gae_lambda: float = common.GAE_LAMBDA
    clip_coef: float = common.CLIP_COEF
    ent_coef: float = common.ENT_COEF
    anneal_ent_coef: bool = False
    num_minibatches: int = common.NUM_MINIBATCHES
    update_epochs: int = common.UPDATE_EPOCHS
    encoder_size: int = 0
    layer_norm: bool = False
    recurrent: bool = True
    recurrent_critic: bool = True
    critic_context: bool = False
    norm_obs: bool = False
    norm_values: bool = False
    separate_clips: bool = False
    bptt_steps: int = 32
    """length of the chunks that training replays"""
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    """type of the GRU's matrix products; states, heads, losses and the optimiser are float32"""
    vmap_agents: bool = False
    """batch the agents' arithmetic together; slower on a CPU, but worth trying on a GPU"""
    unroll: int = 1
    """GRU steps per turn of the compiled loop; more is slower on a CPU, but worth trying on a GPU"""
    seeds: int = 1
    """runs to train as one with `vmap`, from --seed up; the logged timesteps are those of all, and the scores the first's"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.unroll, self.frame_stack, self.num_minibatches, self.update_epochs) < 1:
            raise SystemExit("error: --unroll, --frame-stack, --num-minibatches and --update-epochs must be at least 1")
        if self.seeds < 1:
            raise SystemExit("error: --seeds must be at least 1")
        if self.bptt_steps < 1 or self.num_steps % self.bptt_steps:
            raise SystemExit(f"error: --bptt-steps must divide --num-steps, {self.num_steps}")
        if self.batch_size // self.bptt_steps % self.num_minibatches:
            raise SystemExit(f"error: --num-envs must give a multiple of {self.num_minibatches} chunks in a rollout")


class Network(NamedTuple):
    input_weight: Array  # [inputs, 3 × size], with gates in torch's order: reset, update, candidate
    input_bias: Array
    hidden_weight: Array  # [size, 3 × size]; empty in a feed-forward network, whose input_weight is [inputs, size]
    hidden_bias: Array
    head_weight: Array  # [size, outputs]
    head_bias: Array
    encoder_weight: Any = None  # [inputs, encoder size], if there is that layer
    encoder_bias: Any = None


class Pair(NamedTuple):
    """One value for the actor and one for the critic, such as weights or a hidden state."""

    actor: Any
    critic: Any


class Agent(NamedTuple):
    networks: Pair
    optimiser_state: Any
    hidden_states: Pair  # [envs, size]
    obs_stats: RunningMeanStd
    value_stats: RunningMeanStd
    context_stats: RunningMeanStd
    update_count: Array


class Transition(NamedTuple):
    obs: Array
    episode_start: Array  # true where obs is an episode's first
    action: Array
    logprob: Array
    value: Array
    reward: Array
    done: Array
    context: Any = None  # with --critic-context, the last reward and the step count


class Runner(NamedTuple):
    agents: Agent  # with a leading axis of agents
    env_states: jax_spread.EnvState
    running_scores: Array  # [envs]
    contexts: Any  # [agents, envs, 2], or None
    key: Array


def make_network(
    args: Args, key: Array, size: int, outputs: int, head_gain: float, recurrent: bool, context_size: int
) -> Network:
    keys, orthogonal = jax.random.split(key, 4), jax.nn.initializers.orthogonal
    inputs = args.frame_stack * jax_spread.FRAME_SIZE
    width, encoder_gain = 3 * size if recurrent else size, 0.3 if args.layer_norm else 2**0.5
    return Network(
        encoder_weight=orthogonal(encoder_gain)(keys[3], (inputs, args.encoder_size)) if args.encoder_size else None,
        encoder_bias=jnp.zeros(args.encoder_size) if args.encoder_size else None,
        input_weight=orthogonal()(keys[0], ((args.encoder_size or inputs) + context_size, width)),
        input_bias=jnp.zeros(width),
        hidden_weight=orthogonal()(keys[1], (size, width)) if recurrent else jnp.zeros(0),
        hidden_bias=jnp.zeros(width if recurrent else 0),
        head_weight=orthogonal(head_gain)(keys[2], (size, outputs)),
        head_bias=jnp.zeros(outputs),
    )


def cast_weights(args: Args, networks: Pair) -> Pair:
    """Call this outside a scan, so that the weights are rounded once and not at every step."""
    dtype = args.precision
    return Pair(
        *(n._replace(input_weight=n.input_weight.astype(dtype), hidden_weight=n.hidden_weight.astype(dtype)) for n in networks)
    )


def matmul(inputs: Array, weight: Array) -> Array:
    return jnp.dot(inputs.astype(weight.dtype), weight, preferred_element_type=jnp.float32)


def forward(
    args: Args, network: Network, obs: Array, episode_start: Array, hidden_state: Array, context: Any = None
) -> tuple[Array, Array]:
    """Map obs [steps, envs, inputs], episode_start [steps, envs] and hidden_state [envs, size] to outputs and a new state."""

    def step_gru(hidden_state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        obs, episode_start = step
        hidden_state = jnp.where(episode_start[:, None], 0.0, hidden_state)
        # Projecting the inputs here measured faster on a CPU than projecting the whole chunk before the scan.
        input_r, input_z, input_n = jnp.split(matmul(obs, network.input_weight) + network.input_bias, 3, axis=-1)
        hidden_r, hidden_z, hidden_n = jnp.split(matmul(hidden_state, network.hidden_weight) + network.hidden_bias, 3, axis=-1)
        candidate = jnp.tanh(input_n + jax.nn.sigmoid(input_r + hidden_r) * hidden_n)
        hidden_state = candidate + jax.nn.sigmoid(input_z + hidden_z) * (hidden_state - candidate)
        return hidden_state, hidden_state

    if args.encoder_size:
        obs = jax.nn.relu(obs @ network.encoder_weight + network.encoder_bias)
        obs = jax.nn.standardize(obs) if args.layer_norm else obs
    if context is not None:
        obs = jnp.concatenate([obs, context], axis=-1)
    if network.hidden_weight.size:
        hidden_state, hidden_states = jax.lax.scan(step_gru, hidden_state, (obs, episode_start), unroll=args.unroll)
    else:
        hidden_states = matmul(obs, network.input_weight) + network.input_bias
    return jnp.tanh(hidden_states) @ network.head_weight + network.head_bias, hidden_state


def run_networks(
    args: Args, networks: Pair, obs: Array, episode_start: Array, hidden_states: Pair, context: Any
) -> tuple[Array, Array, Pair]:
    """Return log-probabilities [steps, envs, actions], values [steps, envs] and hidden states. `networks` is already cast."""
    logits, actor_hidden_state = forward(args, networks.actor, obs, episode_start, hidden_states.actor)
    values, critic_hidden_state = forward(args, networks.critic, obs, episode_start, hidden_states.critic, context)
    return jax.nn.log_softmax(logits), values[..., 0], Pair(actor_hidden_state, critic_hidden_state)


def gather_logprobs(logprobs: Array, actions: Array) -> Array:
    return jnp.take_along_axis(logprobs, actions[..., None], axis=-1)[..., 0]


def make_optimiser(args: Args) -> optax.GradientTransformation:
    def get_learning_rate(count: Any) -> Any:
        return args.learning_rate * (1 - count // (args.update_epochs * args.num_minibatches) / args.num_updates)

    clip = optax.clip_by_global_norm(common.MAX_GRAD_NORM)
    separate_clip = optax.stateless(
        lambda gradients, _: Pair(*(clip.update(gradient, optax.EmptyState())[0] for gradient in gradients))
    )
    return optax.chain(separate_clip if args.separate_clips else clip, optax.adam(get_learning_rate, eps=common.ADAM_EPS))


def make_agent(args: Args, key: Array) -> Agent:
    actor_key, critic_key = jax.random.split(key)
    actor = make_network(args, actor_key, args.actor_size, len(jax_spread.ACTION_FORCES), 0.01, args.recurrent, 0)
    critic = make_network(
        args, critic_key, args.critic_size, 1, 1.0, args.recurrent and args.recurrent_critic, 2 * args.critic_context
    )
    networks = Pair(actor, critic)
    hidden_states = Pair(*(jnp.zeros((args.num_envs, len(network.hidden_weight))) for network in networks))
    stats = make_running_stats(args.frame_stack * jax_spread.FRAME_SIZE), make_running_stats(1), make_running_stats(2)
    return Agent(networks, make_optimiser(args).init(networks), hidden_states, *stats, jnp.zeros(()))


def map_over_agents(args: Args, function: Callable[..., Any], per_agent: Any) -> Callable[..., Any]:
    """Map `function(args, per_agent, *inputs)` over a leading axis of agents. `per_agent` is sliced now, not at every call."""
    if args.vmap_agents:
        return partial(jax.vmap(partial(function, args)), per_agent)

    def unstack(tree: Any) -> list[Any]:
        return [jax.tree.map(itemgetter(agent_index), tree) for agent_index in range(jax_spread.NUM_AGENTS)]

    def call_for_each_agent(*inputs: Any) -> Any:
        results = [function(args, part, *agent_inputs) for part, agent_inputs in zip(parts, unstack(inputs))]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)

    parts = unstack(per_agent)
    return call_for_each_agent


def make_runner(args: Args, seed: Any) -> Runner:
    agent_key, env_key, key = jax.random.split(jax.random.key(seed), 3)
    # Not vmap: with it, start-up hung on a CPU with two cores.
    agents = jax.lax.map(partial(make_agent, args), jax.random.split(agent_key, jax_spread.NUM_AGENTS))
    env_states = jax.vmap(partial(jax_spread.reset, frames=args.frame_stack))(jax.random.split(env_key, args.num_envs))
    contexts = jnp.zeros((jax_spread.NUM_AGENTS, args.num_envs, 2)) if args.critic_context else None
    return Runner(agents, env_states, jnp.zeros(args.num_envs), contexts, key)


def collect_rollout(args: Args, runner: Runner) -> tuple[Runner, Pair, Transition, Array]:
    """Return the runner, each chunk's initial hidden states [chunks, agents, envs, size], the transitions
    [chunks, steps, agents, envs, ...] and the team's score [chunks, steps, envs] where an episode ended, else NaN."""
    policies = map_over_agents(args, run_networks, cast_weights(args, runner.agents.networks))
    step_envs = jax.vmap(partial(jax_spread.step, v2=args.env_id == "simple_spread_v2"))

    def step(runner: Runner, _: None) -> tuple[Runner, tuple[Transition, Array]]:
        key, action_key, env_key = jax.random.split(runner.key, 3)
        obs = runner.env_states.obs.swapaxes(0, 1)  # [agents, envs, inputs]
        episode_start = jnp.broadcast_to(runner.env_states.time == 0, obs.shape[:2])
        inputs = jax.vmap(normalise_obs)(obs, runner.agents.obs_stats) if args.norm_obs else obs
        contexts = (
            jax.vmap(normalise_obs)(runner.contexts, runner.agents.context_stats)[:, None] if args.critic_context else None
        )
        logprobs, values, hidden_states = policies(
            inputs[:, None], episode_start[:, None], runner.agents.hidden_states, contexts
        )
        actions = jax.random.categorical(action_key, logprobs[:, 0])
        env_states, scores, done = step_envs(jax.random.split(env_key, args.num_envs), runner.env_states, actions.T)
        rewards = scores.clip(-1, 1) if args.clip_rewards else scores
        totals = runner.running_scores + scores.sum(axis=1)
        dones = jnp.broadcast_to(done, episode_start.shape)
        transition = Transition(
            obs,
            episode_start,
            actions,
            gather_logprobs(logprobs[:, 0], actions),
            values[:, 0],
            rewards.T,
            dones,
            runner.contexts,
        )
        if args.critic_context:
            contexts = jnp.stack([rewards.T, runner.contexts[..., 1] + 1], axis=-1) * ~dones[..., None]
        agents = runner.agents._replace(hidden_states=hidden_states)
        runner = Runner(agents, env_states, jnp.where(done, 0.0, totals), contexts, key)
        return runner, (transition, jnp.where(done, totals, jnp.nan))

    def collect_chunk(before: Runner, _: None) -> tuple[Runner, tuple[Pair, Transition, Array]]:
        after, (transitions, scores) = jax.lax.scan(step, before, length=args.bptt_steps)
        return after, (before.agents.hidden_states, transitions, scores)

    runner, (initial_states, transitions, scores) = jax.lax.scan(
        collect_chunk, runner, length=args.num_steps // args.bptt_steps
    )
    return runner, initial_states, transitions, scores


def compute_gae(
    transitions: Transition, last_value: Array, gamma: float = common.GAMMA, lam: float = common.GAE_LAMBDA
) -> Array:
    """Return the advantages of one agent's transitions [chunks, steps, envs]."""

    def step(carry: tuple[Array, Array], transition: Transition) -> tuple[tuple[Array, Array], Array]:
        next_advantage, next_value = carry
        advantage = transition.reward - transition.value + gamma * ~transition.done * (next_value + lam * next_advantage)
        return (advantage, transition.value), advantage

    in_order = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), transitions)
    _, advantages = jax.lax.scan(step, (jnp.zeros_like(last_value), last_value), in_order, reverse=True)
    return advantages.reshape(transitions.value.shape)


def compute_loss(
    networks: Pair, args: Args, hidden_states: Pair, batch: Transition, advantages: Array, progress: Any = 0
) -> Array:
    logprobs, values, _ = run_networks(
        args, cast_weights(args, networks), batch.obs, batch.episode_start, hidden_states, batch.context
    )
    returns, clip = advantages + batch.value, args.clip_coef
    advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
    ratio = jnp.exp(gather_logprobs(logprobs, batch.action) - batch.logprob)
    policy_loss = jnp.maximum(-advantages * ratio, -advantages * ratio.clip(1 - clip, 1 + clip)).mean()
    clipped_values = batch.value + (values - batch.value).clip(-clip, clip)
    value_loss = 0.5 * jnp.maximum((values - returns) ** 2, (clipped_values - returns) ** 2).mean()
    entropy = -(jnp.exp(logprobs) * logprobs).sum(axis=-1).mean()
    ent_coef = args.ent_coef * (1 - progress) if args.anneal_ent_coef else args.ent_coef
    return policy_loss - ent_coef * entropy + common.VF_COEF * value_loss


def rescale_values(args: Args, agent: Agent, transitions: Transition, last_value: Array) -> tuple[Agent, Transition, Array]:
    """Apply PopArt. Return the agent with the critic's new units, and the transitions and advantages in those units."""
    old, critic = agent.value_stats, agent.networks.critic
    values = old.mean + old.std * transitions.value
    advantages = compute_gae(transitions._replace(value=values), old.mean + old.std * last_value, args.gamma, args.gae_lambda)
    new = update_running_stats(old, advantages + values, min_update_rate=0.05)
    bias = (old.mean + old.std * critic.head_bias - new.mean) / new.std
    critic = critic._replace(head_weight=critic.head_weight * old.std / new.std, head_bias=bias)
    agent = agent._replace(networks=agent.networks._replace(critic=critic), value_stats=new)
    return agent, transitions._replace(value=(values - new.mean) / new.std), advantages / new.std


def apply_contexts(args: Args, agent: Agent, initial_states: Pair, transitions: Transition) -> tuple[Agent, Transition]:
    """Standardise the contexts by statistics that include this rollout, and compute the values from them, as the script does.

    The compiler then drops a feed-forward critic from the rollout.
    """
    stats = update_running_stats(agent.context_stats, transitions.context, min_update_rate=0)
    context, run_critic = (
        normalise_obs(transitions.context, stats),
        partial(forward, args, cast_weights(args, agent.networks).critic),
    )
    values, _ = jax.vmap(run_critic)(transitions.obs, transitions.episode_start, initial_states.critic, context)
    return agent._replace(context_stats=stats), transitions._replace(value=values[..., 0], context=context)


def learn(
    args: Args, agent: Agent, key: Array, initial_states: Pair, transitions: Transition, next_obs: Array, next_context: Any
) -> Agent:
    """Update one agent from its initial_states [chunks, envs, size] and transitions [chunks, steps, envs, ...]."""
    if args.norm_obs:
        stats = agent.obs_stats
        agent = agent._replace(obs_stats=update_running_stats(stats, transitions.obs, min_update_rate=0))
        transitions, next_obs = (
            transitions._replace(obs=normalise_obs(transitions.obs, stats)),
            normalise_obs(next_obs, stats),
        )
    if args.critic_context:
        agent, transitions = apply_contexts(args, agent, initial_states, transitions)
        next_context = normalise_obs(next_context, agent.context_stats)[None]
    _, last_value, _ = run_networks(
        args, cast_weights(args, agent.networks), next_obs[None], transitions.done[-1, -1:], agent.hidden_states, next_context
    )
    if args.norm_values:
        agent, transitions, advantages = rescale_values(args, agent, transitions, last_value[0])
    else:
        advantages = compute_gae(transitions, last_value[0], args.gamma, args.gae_lambda)
    data = transitions, advantages
    data = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), data)  # [steps, chunks × envs, ...]
    initial_states = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), initial_states)

    def train_minibatch(agent: Agent, chunks: Array) -> tuple[Agent, None]:
        hidden_states = jax.tree.map(lambda x: x[chunks], initial_states)
        batch, advantages = jax.tree.map(lambda x: x[:, chunks], data)
        progress = agent.update_count / args.num_updates
        gradients = jax.grad(compute_loss)(agent.networks, args, hidden_states, batch, advantages, progress)
        updates, optimiser_state = make_optimiser(args).update(gradients, agent.optimiser_state)
        return agent._replace(networks=optax.apply_updates(agent.networks, updates), optimiser_state=optimiser_state), None

    orders = jax.vmap(lambda key: jax.random.permutation(key, len(initial_states.actor)))(
        jax.random.split(key, args.update_epochs)
    )
    agent, _ = jax.lax.scan(train_minibatch, agent, orders.reshape(args.update_epochs * args.num_minibatches, -1))
    return agent._replace(update_count=agent.update_count + 1)


def run_update(args: Args, runner: Runner) -> tuple[Runner, Array]:
    runner, initial_states, transitions, scores = collect_rollout(args, runner)
    keys = jax.random.split(runner.key, 1 + jax_spread.NUM_AGENTS)
    initial_states = jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), initial_states)
    transitions = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), transitions)
    agents = map_over_agents(args, learn, runner.agents)(
        keys[1:], initial_states, transitions, runner.env_states.obs.swapaxes(0, 1), runner.contexts
    )
    return runner._replace(agents=agents, key=keys[0]), scores.reshape(-1, args.num_envs)


def build_trainer(args: Args) -> tuple[Runner, Callable[[Runner], tuple[Runner, Array]]]:
    """Return the initial runner and the compiled update. With several seeds, runner and scores have a leading axis of seeds."""
    if args.seeds == 1:
        return jax.jit(partial(make_runner, args))(args.seed), jax.jit(partial(run_update, args), donate_argnums=0)
    runners = jax.lax.map(partial(make_runner, args), args.seed + jnp.arange(args.seeds))
    return runners, jax.jit(jax.vmap(partial(run_update, args)), donate_argnums=0)


def train(args: Args) -> None:
    runner, compiled = build_trainer(args)
    log = common.RunLogger(args.run_dir, jax.devices()[0].device_kind, args.precision)
    for update_count in range(1, args.num_updates + 1):
        runner, scores = jax.block_until_ready(compiled(runner))
        scores = np.asarray(scores).reshape(args.seeds, -1, args.num_envs)[0]
        ended = ~np.isnan(scores)
        steps = (update_count - 1) * args.batch_size + (ended.nonzero()[0] + 1) * args.num_envs
        log.record_episodes(zip((steps * args.seeds).tolist(), scores[ended].tolist()))
        log.record_update(update_count * args.batch_size * args.seeds, float(scores[ended].mean()) if ended.any() else np.nan)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if args.recipe == "tuned":
        args = tyro.cli(Args, default=Args(args.run_dir, **common.TUNED))
    if not args.cuda:
        jax.config.update("jax_platforms", "cpu")
    # Cache compiled code for the next run, as our scripts do.
    jax.config.update("jax_compilation_cache_dir", str(CACHE_HOME / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    train(args)


if __name__ == "__main__":
    main()
