"""The command ppo-baseline, which trains any of the ten algorithms."""

import importlib
import sys
from collections.abc import Sequence
from itertools import pairwise

from decentralised_ppo.baselines import FAMILY_BY_ALGORITHM
from decentralised_ppo.errors import Stop, command

USAGE = f"""usage: ppo-baseline --algorithm NAME [FLAGS]

Train one of the baselines of Lee et al. (2021): {", ".join(FAMILY_BY_ALGORITHM)}.
Give --help with --algorithm to see that algorithm's flags."""


def find_algorithm(argv: Sequence[str]) -> str | None:
    """Return the value of the last --algorithm in `argv`, if any."""
    tokens = [token for arg in argv for token in (arg.split("=", 1) if arg.startswith("--algorithm=") else [arg])]
    names = [value for flag, value in pairwise(tokens) if flag == "--algorithm"]
    return names[-1] if names else None


@command
def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    name = find_algorithm(argv)
    if name is None and {"-h", "--help"} & set(argv):
        print(USAGE)
        return 0
    if name is None or name.lower() not in FAMILY_BY_ALGORITHM:
        problem = "is missing" if name is None else f"{name!r} is unknown"
        raise Stop(f"--algorithm {problem}; choose from {', '.join(FAMILY_BY_ALGORITHM)}")
    return importlib.import_module(f"decentralised_ppo.baselines.{FAMILY_BY_ALGORITHM[name.lower()]}").main(argv)


if __name__ == "__main__":
    sys.exit(main())
