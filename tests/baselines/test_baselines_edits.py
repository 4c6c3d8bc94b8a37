"""An edit to a baseline takes effect as written."""

import copy
from pathlib import Path

import pytest
import torch
from baseline_support import ALGORITHMS, BATCH, make_argv, open_team, read_networks, train_baseline
from case_selection import mark_exhaustive_except
from torch import nn

from decentralised_ppo.baselines import FAMILY_FILES
from decentralised_ppo.baselines.networks import descend, follow
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.training import Run

RUN = Path("run")
STOCK_MAIN = "    return train(parse_args(sys.argv[1:] if argv is None else argv), Team, __file__)\n"
ANNEALING_MAIN = """\
    args = parse_args(argv)

    class AnnealingTeam(Team):
        def run_update(self, update):
            args.ent_coef = 5.0
            return super().run_update(update)

    return train(args, AnnealingTeam, __file__)
"""
STATEFUL_MAIN = """\
    class StatefulTeam(Team):
        def build(self):
            super().build()
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=2, gamma=0.5)

        def learn(self, steps):
            self.reward_sum = getattr(self, "reward_sum", 0) + steps.rewards.mean()
            self.args.gamma *= 0.9
            metrics = super().learn(steps._replace(rewards=steps.rewards - self.reward_sum))
            self.scheduler.step()
            return metrics

    return train(parse_args(argv), StatefulTeam, __file__)
"""


def load_edited_copy(family, *replacements):
    source = FAMILY_FILES[family].read_text("utf-8")
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("edited.py").write_text(source, "utf-8")
    return load_script(Path("edited.py"), interface=())


def train_copy(script, run_directory, flags="", updates=3):
    return script.main(
        make_argv(script.Args.algorithm, f"--total-timesteps {updates * BATCH} --run-dir {run_directory} {flags}")
    )


def test_a_change_to_the_args_of_main_reaches_the_loss():
    assert train_copy(load_edited_copy("mappo", (STOCK_MAIN, ANNEALING_MAIN)), RUN) == 0
    assert train_baseline("mappo", "flag", "--ent-coef 5") == 0
    torch.testing.assert_close(read_networks(RUN), read_networks(Path("flag")), rtol=0, atol=0)


def test_the_log_has_the_learning_rate_that_the_optimiser_used(monkeypatch):
    logged_rates = []
    monkeypatch.setattr(Run, "log", lambda run, outcomes, metrics, learning_rate: logged_rates.append(learning_rate))
    schedule = '        self.optimizer.param_groups[0]["lr"] /= 2\n        history: list[Any] = []\n'
    assert (
        train_copy(load_edited_copy("mappo", ("        history: list[Any] = []\n", schedule)), RUN, "--learning-rate 0.008")
        == 0
    )
    assert logged_rates == [0.004, 0.002, 0.001]


@pytest.mark.slow
@pytest.mark.parametrize("family", mark_exhaustive_except(["mappo", "dqn"], "dqn"))
def test_a_resume_keeps_the_state_that_a_copy_adds(family):
    script = load_edited_copy(family, (STOCK_MAIN, STATEFUL_MAIN))
    assert train_copy(script, RUN, f"--stop-at {3 * BATCH}", updates=6) == 0
    assert train_copy(script, RUN, updates=6) == 0 and train_copy(script, "uninterrupted", updates=6) == 0
    torch.testing.assert_close(read_networks(RUN), read_networks(Path("uninterrupted")), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["hook", "method of an instance", "method of a class"])
@pytest.mark.parametrize("algorithm", ["mappo", "rmappo"])
def test_a_weight_that_changes_during_a_rollout_is_used_at_the_next_step(algorithm, method, monkeypatch):
    with open_team(algorithm, "--precision bfloat16") as team:
        (network,) = team.policy.networks
        layer, forward, outputs = network.gru.input if network.memory else network.layers[0], type(network).forward, []

        def zero_weights(module, inputs, output):
            outputs.append(output)
            for parameter in (layer.weight, network.gru.recurrent.weight) if network.memory else (layer.weight,):
                parameter.data.zero_()  # `.data` leaves the tensor's version counter unchanged
            return output

        if method == "hook":
            network.register_forward_hook(zero_weights)
        elif method == "method of an instance":
            network.forward = lambda *inputs: zero_weights(network, inputs, forward(network, *inputs))
        else:
            monkeypatch.setattr(type(network), "forward", lambda self, *x: zero_weights(self, x, forward(self, *x)))
        states = team.rollout()[0].states
    if network.memory:  # with zero weights and biases, a GRU halves its state at each step
        assert states[1].any() and states[2:] == pytest.approx(states[1:-1] / 2, rel=0.01)
    else:
        assert outputs[0].any() and not torch.cat(outputs[1:]).any()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_stock_policy_keeps_the_kernels_weight_cache(algorithm):
    with open_team(algorithm) as team:
        assert team.players.runs_only_package_code()


def test_descend_trains_every_parameter_group_and_skips_frozen_parameters():
    first, frozen, second = (nn.Parameter(torch.ones(()), requires_grad=flag) for flag in (True, False, True))
    optimizer = torch.optim.SGD([{"params": [first, frozen]}, {"params": [second], "lr": 0.5}], lr=0.25)
    descend(optimizer, first + frozen + second)
    assert [first.item(), frozen.item(), second.item()] == [0.75, 1, 0.5]


def test_a_target_network_gets_the_online_networks_buffers():
    online = nn.BatchNorm1d(1)
    target = copy.deepcopy(online)
    online(torch.tensor([[1.0], [5.0]]))
    follow(target, online, 1)
    assert target.running_mean.item() == pytest.approx(0.3)
