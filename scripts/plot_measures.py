#!/usr/bin/env python3
"""Draws the dissertation's Figure 4.2 from the training script's own measures. Usage: plot_measures.py FILE.png"""

import sys
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure

sys.path[0] = str(Path(__file__).resolve().parents[1])

from decentralised_ppo.errors import Stop, command, file_errors  # noqa: E402
from decentralised_ppo.report.style import COLOURS, RC_PARAMS  # noqa: E402
from decentralised_ppo.storage.method_labels import NAMES  # noqa: E402
from ppo_decentralised_ram import REGULARISERS  # noqa: E402

ACTION_COUNT = 6


@command
def main(argv: list[str]) -> int:
    if len(argv) != 1 or not argv[0].endswith(".png"):
        raise Stop("give the PNG file to write")
    probability = torch.linspace(0.01, 0.99, 197)  # of one action; the other five share the rest equally
    log_p = torch.stack([probability, *[(1 - probability) / (ACTION_COUNT - 1)] * (ACTION_COUNT - 1)], 1).log()
    with rc_context(RC_PARAMS):  # type: ignore[arg-type]
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        for action, ax in enumerate(figure.subplots(1, 2, sharey=True)):
            for name in ("shannon", "ade", "reco", "gini_neg"):
                measure = REGULARISERS[name].measure
                assert measure
                ax.plot(
                    probability,
                    measure(log_p, log_p[:, action]),
                    label=NAMES[name].removesuffix("(neg)"),
                    c=COLOURS[NAMES[name]],
                )
            title = ["The agent takes that action", "It takes one of the other five"][action]
            ax.set(title=title, xlabel="Probability of one action", ylim=(-6, 12), ylabel="" if action else "Measure m")
        figure.legend(*ax.get_legend_handles_labels(), loc="outside right center")
        with file_errors(path := Path(argv[0])):
            figure.savefig(path, dpi=130)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
