"""Records simple_spread_v2.npz. Run it in its own environment: pip install pettingzoo==1.22.3 pygame 'numpy<2'."""

from pathlib import Path

import numpy as np
from pettingzoo.mpe import simple_spread_v2

random, records = np.random.default_rng(0), []
for seed in (11, 12, 13, 14):
    game = simple_spread_v2.parallel_env(N=2)
    seen, record = game.reset(seed=seed), []
    for _ in range(150):
        # Agents often head for each other, so that there are collisions to compare.
        x, y = seen["agent_0"][8:10]
        chase = (1 + (x > 0), 2 - (x > 0)) if abs(x) > abs(y) else (3 + (y > 0), 4 - (y > 0))
        actions = [int(action) for action in (chase if random.random() < 0.6 else random.integers(5, size=2))]
        before = np.concatenate([seen["agent_0"], seen["agent_1"]])
        seen, rewards, *_ = game.step(dict(zip(game.possible_agents, actions)))
        record.append([*before, *actions, rewards["agent_0"], rewards["agent_1"], not game.agents])
        if not game.agents:
            seen = game.reset()
    records.append(record)
table = np.array(records, np.float32).swapaxes(0, 1)  # [step, game, ...]
parts = dict(zip(["seen", "actions", "rewards", "done"], np.split(table, [24, 26, 28], -1)))
np.savez_compressed(Path(__file__).with_name("simple_spread_v2.npz"), seeds=[11, 12, 13, 14], **parts)
