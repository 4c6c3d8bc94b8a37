"""What TensorBoard's HParams tab shows of a study, asked of TensorBoard's own plugin."""

import json
from pathlib import Path

import pytest
from sweep_support import train_in_process
from synthetic_runs import load_env
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from training_support import BATCH, SMALL
from werkzeug.test import Client

from decentralised_ppo.sweep import cli
from decentralised_ppo.sweep.hparams_columns import was_varied


def read_hparams_tab(logdir):
    """Return the tab's columns, and its rows by the names of the runs."""
    runs = EventMultiplexer().AddRunsFromDirectory(str(logdir)).Reload()
    apps = HParamsPlugin(TBContext(data_provider=MultiplexerDataProvider(runs, str(logdir)))).get_plugin_apps()
    query = json.dumps({"sliceSize": 100, "allowedStatuses": ["STATUS_UNKNOWN"]})
    rows = Client(apps["/session_groups"]).post(data=query).json["sessionGroups"]
    return Client(apps["/experiment"]).post(data="{}").json, {row["name"]: row for row in rows}


def test_defaults_that_follow_the_method_do_not_count_as_varied():
    rows = [
        {"method": "base", "script": "ram", "xi": 0, "kappa": "null", "gamma": 0.9, "num_steps": 256},
        {"method": "reco", "script": "ram", "xi": 0.1, "kappa": 20, "gamma": 0.5, "num_steps": 256},
        {"method": "reco", "script": "ram", "xi": 0.2, "kappa": 20, "gamma": 0.5, "num_steps": 256},
        {"method": "dqn", "script": "dqn", "num_steps": 25},
    ]
    assert [name for name in rows[0] if was_varied(name, rows)] == ["method", "xi", "gamma"]


@pytest.mark.slow
def test_the_tab_has_the_varied_settings_and_the_reports_final_metrics(tmp_path, monkeypatch, capsys):
    def run_sweep(flags, updates):
        training = f"{SMALL} --total-timesteps {8 * BATCH} --stop-at {updates * BATCH}"
        assert cli.main(f"seeds simple_spread --out o --seeds 1 {flags} -- {training}".split()) == 0
        return Path(capsys.readouterr().err.split("tensorboard --logdir ")[1].split()[0])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "run_locally", train_in_process)
    assert list(read_hparams_tab(run_sweep("--methods reco_neg", 2))[1]) == ["reco_neg_xi=-0.001_kappa=20/seed_1"]

    columns, rows = read_hparams_tab(run_sweep("--methods reco_neg --grid gamma=0.99,0.5", 8))
    assert [column["name"] for column in columns["hparamInfos"] if column["differs"]] == ["gamma"]
    assert columns["hparamInfos"][0]["name"] == "gamma" and columns["metricInfos"][0]["name"]["tag"] == "final/team_return"
    settings = load_env(Path("o")).settings
    assert len(rows) == len(settings) == 2
    for setting in settings:
        row = rows[str(setting.runs[0].config.run_directory.relative_to("o"))]
        assert row["hparams"].items() >= {"method": "reco_neg", "xi": -0.001, "gamma": setting.settings["gamma"]}.items()
        shown = {metric["name"]["tag"]: metric["value"] for metric in row["metricValues"]}
        names = {"team_return": "return", "team_score": "score", "episodic_length": "length"}
        names |= {"episodic_return-player0": "return_agent_0", "episodic_return-player1": "return_agent_1"}
        assert shown == pytest.approx({f"final/{tag}": setting.get_sample(f"final_{name}")[0] for tag, name in names.items()})
