"""The methods that learn from a team reward, in environments where agents compete or only seem to."""

from pathlib import Path

import pytest
import torch
from baseline_support import FAST_LEARNING_FLAGS, read_networks, train_baseline
from toy_envs import Toy
from training_support import read_error_line

from decentralised_ppo.baselines.rivalry import RivalryDetector
from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.run_config import read_config


class LateDuel(Toy):
    """Both agents get 1 for each action 0. After 3 steps of only those, a duel follows, which random play rarely reaches.

    The duel's winner is random, and takes 5 from the other in each of the remaining steps.
    """

    def __init__(self):
        super().__init__(length=6)

    def observe(self, agent):
        return torch.full((3,), self.time / self.length).numpy()

    def step(self, actions):
        is_duel = self.time >= 3 and self.zero_count == 6
        reward = list(actions.values()).count(0)
        if self.time < 3:
            self.zero_count = reward + (self.zero_count if self.time else 0)
        stake = 5 * self.random.choice([-1, 1]) * is_duel
        observations, _, *rest = super().step(actions)
        return observations, {"a": reward + stake, "b": reward - stake}, *rest


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["coma", pytest.param("qmix", marks=pytest.mark.exhaustive)])
def test_a_rivalry_that_training_reveals_stops_the_run_which_can_then_resume(algorithm, tmp_path, capsys):
    flags = f"--env-id test_baselines_rivalry:LateDuel {FAST_LEARNING_FLAGS[algorithm]} --total-timesteps 12000"
    flags += " --epsilon-timesteps 500 --learning-rate 5e-3"
    assert train_baseline(algorithm, tmp_path, f"{flags} --stop-at 96") == 0  # random play looks cooperative
    assert train_baseline(algorithm, tmp_path, flags) == 1
    assert "loses (in training their rewards correlate at -0." in read_error_line(capsys)
    assert read_config(tmp_path)["status"] == "failed"
    assert train_baseline(algorithm, tmp_path, f"{flags} --allow-rivalry --stop-at 192") == 0


@pytest.mark.slow
def test_allow_rivalry_trains_rivals_and_changes_no_result():
    assert train_baseline("qmix", "rivals", "--env-id simple_tag --allow-rivalry", updates=1) == 0
    assert train_baseline("coma", "checked") == 0 and train_baseline("coma", "allowed", "--allow-rivalry") == 0
    torch.testing.assert_close(read_networks(Path("checked")), read_networks(Path("allowed")), rtol=0, atol=0)


def make_rewards(kind, generator):
    """Return the rewards [10, 50, 2] of 50 episodes of 10 steps."""
    noise, sides = torch.randn(10, 50, 2, generator=generator), torch.tensor([1.0, -1])
    is_last_step = (torch.arange(10) == 9).view(10, 1, 1)
    match kind:
        case "shared":
            return 10 * noise[..., :1].expand(-1, -1, 2)
        case "zero-sum":
            return noise[..., :1] * sides
        case "unequal stakes":
            return (noise[..., :1] > 0) * torch.tensor([10.0, -1])
        case "rare duel":
            return noise[..., :1] * sides * (noise[..., :1] > 3)
        case "shared, then a duel":
            return torch.where(is_last_step, noise[..., :1].sign() * sides, 2.0 * (torch.arange(10) % 2).view(10, 1, 1))
        case "paid in different steps":
            return torch.eye(10, 2)[:, None] * (noise[:1, :, :1] > 0) * sides
        case "independent":
            return noise.sign()
        case "independent, constant in an episode":
            return noise[:1].expand(10, -1, -1)
        case "alternating":
            return torch.cat([noise[..., :1] > 0, noise[..., :1] <= 0], -1).float()
        case "constant":
            return torch.tensor([1.3, -0.1]).expand(10, 50, 2)


def play_rollouts(detector, kind, count):
    generator, done = torch.Generator().manual_seed(0), (torch.arange(10) == 9)[:, None].expand(10, 50)
    for _ in range(count):
        for part in zip(make_rewards(kind, generator).split(7), done.split(7)):  # a rollout may end within an episode
            detector.check_rollout(*part)


@pytest.mark.parametrize(
    "kind, statistic",
    [(kind, "rewards") for kind in ("zero-sum", "unequal stakes", "rare duel")]
    + [(kind, "returns") for kind in ("shared, then a duel", "paid in different steps")],
)
def test_long_cooperation_does_not_hide_a_later_rivalry(kind, statistic):
    detector = RivalryDetector("QMIX", "env", "ab")
    play_rollouts(detector, "shared", 20)
    with pytest.raises(Stop, match=f"gains as . loses .* {statistic} correlate at -1.00"):
        play_rollouts(detector, kind, 12)


@pytest.mark.parametrize("kind", ["shared", "independent", "independent, constant in an episode", "alternating", "constant"])
def test_rewards_that_only_differ_are_no_rivalry(kind):
    detector = RivalryDetector("QMIX", "env", "ab")
    play_rollouts(detector, kind, 101)
    assert len(detector.rewards) < 2000  # the windows were checked and cleared


def test_episodes_that_never_end_are_checked_too():
    rewards = torch.randn(100, 1000, 1, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, -1])
    with pytest.raises(Stop, match="gains as . loses"):
        RivalryDetector("COMA", "env", "ab").check_rollout(rewards, torch.zeros(100, 1000, dtype=torch.bool))
