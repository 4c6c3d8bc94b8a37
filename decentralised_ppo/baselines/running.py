"""The training loop that all baselines share."""

from pathlib import Path

from decentralised_ppo.baselines import SHARED_FILES
from decentralised_ppo.baselines.flags import BaselineArgs
from decentralised_ppo.baselines.team import BaselineTeam
from decentralised_ppo.training import Run


def train(args: BaselineArgs, team_type: type[BaselineTeam], script: str | Path) -> int:
    """Train until the run ends or is stopped, and return the exit status. `script` is the file that defines `team_type`."""
    with Run(args, script, SHARED_FILES) as run:
        team = team_type(args, run.games, run.hardware)
        update = None
        for update in run.updates(team):
            outcomes, metrics = team.run_update(update)
            run.log(outcomes, metrics, team.get_learning_rate())
        if update is not None:
            team.save_large_state(run.run_directory)
    return run.exit_status
