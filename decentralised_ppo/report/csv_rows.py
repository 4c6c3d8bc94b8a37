"""The unrounded rows of summary.csv, runs.csv, evaluations.csv and the two across-games CSV files."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from decentralised_ppo.analysis.across_envs import AggregateResult
from decentralised_ppo.analysis.comparisons import Comparison, Estimates, compute_estimates
from decentralised_ppo.analysis.crossplay import CrossPlay
from decentralised_ppo.analysis.csv_logs import DIAGNOSTICS
from decentralised_ppo.analysis.groups import EnvGroup, Setting
from decentralised_ppo.analysis.setting_names import find_varying_keys, make_key
from decentralised_ppo.common.intervals import Estimate
from decentralised_ppo.report.verdict import format_finding

Row = dict[str, Any]


def make_interval_columns(name: str, estimate: Estimate | None) -> Row:
    return dict(zip((name, f"{name}_ci_low", f"{name}_ci_high"), estimate or (None, None, None)))


def _make_provenance_columns(env: EnvGroup, setting: Setting) -> Row:
    version = setting.script_version
    return {"up_to": env.up_to, "game_source": env.version, "script_name": version.file_name, "code": "+".join(version.code)}


def _serialise_setting(value: Any) -> Any:
    if isinstance(value, list) and len(set(map(make_key, value))) == 1:  # equal for all agents
        value = value[0]
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def make_summary_rows(env: EnvGroup, estimates: dict[Setting, Estimates], comparisons: list[Comparison]) -> list[Row]:
    # A round robin's comparisons span two settings, so they have no row.
    tests = {
        (test.settings[0], test.side): test for test in comparisons if [test.name] == [item.name for item in test.settings]
    }
    per_agent = [f"final_{kind}_{agent}" for kind in ("return", "score", "entropy") for agent in env.agents]
    rows = []
    for setting in env.settings:
        row: Row = {"env_id": env.env_id, "setting": setting.name, "method": setting.method}
        row |= {name: _serialise_setting(setting.settings.get(name)) for name in ("regulariser", "xi", "kappa")}
        row |= {
            "ablation": setting.ablation,
            "seeds": len(setting.seeds),
            "failed": setting.count_runs("failed"),
            "unfinished": setting.count_runs("running", "interrupted"),
            "left_out": setting.count_runs("copy", "empty", "damaged"),
        }
        for name, estimate in (estimates.get(setting) or compute_estimates(env, setting)).items():
            row |= make_interval_columns(name, estimate)
        row |= {
            name: setting.compute_mean(name) for name in [*per_agent, *(f"final_{name}" for name in DIAGNOSTICS), "episodes"]
        }
        row["time_to_90"] = None if not env.cooperative else "never" if setting.time_to_90 == np.inf else setting.time_to_90
        for side in env.sides or [""]:
            test, suffix = tests.get((setting, side)), f"_{side}" if side else ""
            row |= make_interval_columns(f"difference{suffix}", test.difference if test else None)
            row |= {f"p{suffix}": test and test.p, f"p_holm{suffix}": test and test.p_holm}
            row[f"verdict{suffix}"] = test and format_finding(env, test)
        row |= {"compared_with": setting.base and setting.base.name, "stopped_earlier": setting.count_runs("stopped")}
        row |= _make_provenance_columns(env, setting)
        row |= {"script": setting.script, "script_versions": len(setting.script_version.code), "metric": env.metric}
        rows.append(row | {"settings": json.dumps(setting.settings, ensure_ascii=False)})
    return rows


def make_run_rows(envs: Sequence[EnvGroup]) -> list[Row]:
    """A row has a column for each setting that varies, and for the precision and each package version if they vary."""
    settings = [setting for env in envs for setting in env.settings]
    names = dict.fromkeys(name for setting in settings for name in setting.settings)
    varying_settings = find_varying_keys([{name: setting.settings.get(name) for name in names} for setting in settings])
    varying_runtime = find_varying_keys([run.config.runtime for setting in settings for run in setting.runs])
    runs = [(env, setting, run) for env in envs for setting in env.settings for run in setting.runs]
    rows = []
    for env, setting, run in runs:
        counted = run.status == "finished"
        row: Row = {"env_id": env.env_id, "setting": setting.name, "seed": run.config.seed}
        row |= {
            "status": run.config.status if counted else run.status,
            "note": run.note,
            "folder": str(run.config.run_directory),
        }
        row |= {"counted": counted} | _make_provenance_columns(env, setting)
        row |= {f"ran_with_{name}": run.config.runtime.get(name) for name in varying_runtime}
        for name in (name for name in varying_settings if name != "env_id"):  # a custom flag may collide with another column
            collides = name in row or name in ("episodes", "timesteps", "late_distance") or name.startswith(("final_", "mean_"))
            row[f"setting_{name}" if collides else name] = _serialise_setting(setting.settings.get(name))
        rows.append(row | (run.metrics.values if counted else {}))
    return rows


def make_evaluation_rows(crossplay: CrossPlay) -> list[Row]:
    rows = []
    for lineup in crossplay.lineups:
        row: Row = {"file": str(crossplay.path), "environment": crossplay.title, "actions": crossplay.action_mode}
        row |= {"agents": " / ".join(lineup.methods), "partners": lineup.relation, "matches": len(lineup.values)}
        for metric in lineup.values:
            row |= make_interval_columns(metric, lineup.estimate_mean(metric))
        rows.append(row)
    return rows


def make_aggregate_rows(result: AggregateResult) -> list[Row]:
    return [
        {"method": method.name}
        | make_interval_columns("iqm", method.iqm)
        | make_interval_columns("probability_of_improvement", method.probability_of_improvement)
        for method in result.methods
    ]


def make_score_rows(result: AggregateResult) -> list[Row]:
    return [
        {"method": method.name, "game": env.name, "setting": setting.name, "seed": run.config.seed, "score": score}
        for method in result.methods
        for env, setting, scores in zip(result.envs, method.settings, method.scores)
        for run, score in zip(setting.finished_runs, scores)
    ]
