"""The formatted tables of one environment."""

from collections.abc import Iterator

import numpy as np

from decentralised_ppo.analysis.comparisons import Comparison, Estimates
from decentralised_ppo.analysis.groups import EnvGroup, Setting, group_by
from decentralised_ppo.analysis.round_robin import RoundRobin, find_round_robins
from decentralised_ppo.analysis.setting_names import ABLATIONS, make_name_sort_key
from decentralised_ppo.analysis.statistics import estimate_mean
from decentralised_ppo.report.markup import (
    MISSING,
    Table,
    format_estimate,
    format_margin,
    format_mean_std,
    format_number,
    format_p_value,
)
from decentralised_ppo.storage.method_labels import join_agent_labels

INTERVALS_CAPTION = "Brackets hold 95% intervals over seeds."


def _get_ranked_columns(env: EnvGroup, *columns: str) -> dict[str, int]:
    """Rank `columns` by the highest value, but only if that is the best, and all settings of `env` share a protocol."""
    is_comparable = env.cooperative and env.is_judged_by_reward and len(set(map(env.get_protocol, env.finished_settings))) == 1
    return dict.fromkeys(columns, 1) if is_comparable else {}


def _get_outcome_columns(env: EnvGroup) -> dict[str, str]:
    return {text[0].upper() + text[1:]: metric for metric, text in env.outcomes.items()}


def _make_count_cells(setting: Setting) -> dict[str, str]:
    return {"Setting": setting.name, "Seeds": str(len(setting.seeds)), "Failed": str(setting.count_runs("failed") or MISSING)}


def make_headline_table(env: EnvGroup, comparisons: list[Comparison]) -> Table:
    """Make a minimal results table that fits one column of an article."""
    p_values = {(comparison.name, comparison.side): comparison.p_holm for comparison in comparisons}
    rows = []
    for setting in env.finished_settings:
        row = _make_count_cells(setting)
        for side, (title, metric) in zip(env.sides or [""], _get_outcome_columns(env).items()):
            row[title] = format_margin(setting.estimate_mean(metric))
            row[f"p, {side}" if side else "p"] = format_p_value(p_values.get((setting.name, side)))
        rows.append(row)
    test = f"Welch's test against {env.reference_name}, with Holm's correction"
    caption = f"Means ± half their 95% interval over seeds. p is from {test}."
    return Table("headline", caption, rows, _get_ranked_columns(env, *_get_outcome_columns(env)))


def make_results_table(env: EnvGroup, estimates: dict[Setting, Estimates]) -> Table:
    columns = _get_outcome_columns(env) | {"Entropy": "final_entropy"}
    optional = [title for title in ("Entropy", "Final return", "Final score", "Distance") if title != next(iter(columns))]
    if env.competitive:
        caption = f"The first agent's {env.metric} minus the second's, over the last 10% of episodes."
    elif env.sides:
        caption = f"Each side's {env.metric} at the end of training, summed over its agents."
    else:
        caption = f"Team results at the end of training, and the mean {env.metric} over all of it."
        columns |= {"Final return": "final_return", "Final score": "final_score"}
        columns |= {f"Mean {env.metric}": f"mean_{env.metric}", "Distance": "final_distance"}
    rows = [
        _make_count_cells(setting)
        | {title: format_estimate(values[metric]) for title, metric in columns.items()}
        | {"Episode length": format_number(setting.compute_mean("final_length"))}
        for setting, values in estimates.items()
    ]
    ranks = _get_ranked_columns(env, "Final return", "Final score", f"Mean {env.metric}")
    caption += f" Entropy is in nats, averaged over agents. {INTERVALS_CAPTION}"
    return Table("results", caption, rows, ranks, optional_columns=optional)


def _make_means_table(env: EnvGroup, name: str, caption: str, columns: dict[str, str]) -> Table:
    rows = [
        {"Setting": setting.name} | {title: format_estimate(setting.estimate_mean(metric)) for title, metric in columns.items()}
        for setting in env.finished_settings
    ]
    return Table(name, f"{caption} {INTERVALS_CAPTION}", rows)


def make_agent_table(env: EnvGroup) -> Table:
    columns = {agent: f"final_{env.reward_kind}_{agent}" for agent in env.agents}
    return _make_means_table(env, "agents", f"Each agent's final {env.reward_kind}.", columns)


def make_info_table(env: EnvGroup) -> Table:
    caption = "The environment's own metrics at the end of training, over the episodes that have them."
    return _make_means_table(env, "info", caption, {name: f"final_{name}" for name in env.info_names})


def make_improvement_table(env: EnvGroup, estimates: dict[Setting, Estimates]) -> Table:
    iqm_title = f"IQM of final {env.metric}"
    columns = {iqm_title: "iqm_return", "Final gain (%)": "final_improvement", "Mean gain (%)": "mean_improvement"}
    columns[f"P(beats {env.reference_name})"] = "probability_of_improvement"
    rows = [
        {"Setting": setting.name}
        | {title: format_estimate(values.get(metric)) for title, metric in columns.items()}
        | {"Time to 90% (%)": "never" if setting.time_to_90 == np.inf else format_number(setting.time_to_90)}
        | {"Entropy": format_number(setting.compute_mean("final_entropy"))}
        for setting, values in estimates.items()
    ]
    caption = (
        f"Gains are in percent of the size of {env.reference_name}'s {env.metric}. Time to 90% is the share of episodes played "
        f"before reaching the 90th percentile of its curve. {INTERVALS_CAPTION} "
        "The interquartile mean (IQM) and P get theirs from ten seeds up."
    )
    # Gains over different bases cannot be ranked.
    ranked = list(columns) if len({setting.base for setting in estimates} - {None}) == 1 else [iqm_title]
    return Table("against-base", caption, rows, _get_ranked_columns(env, *ranked))


def make_significance_table(env: EnvGroup, comparisons: list[Comparison]) -> Table:
    rows = [
        {"Setting": comparison.name, "Side": comparison.side or MISSING, "Difference": format_estimate(comparison.difference)}
        | {"p": format_p_value(comparison.p), "p (Holm)": format_p_value(comparison.p_holm)}
        for comparison in comparisons
        if comparison.p is not None
    ]
    note = "The intervals are not corrected for the number of tests."
    return Table("tests", f"Welch's tests against {env.reference_name}. {INTERVALS_CAPTION} {note}", rows)


def make_ablation_table(env: EnvGroup, metric: str) -> Table:
    def format_cell(setting: Setting) -> str:
        if not setting.estimate_mean(metric):
            return MISSING if setting.seeds else "no finished run"
        entropy = "" if (mean := setting.compute_mean("final_entropy")) is None else f", H {format_number(mean)}"
        return f"{format_mean_std(setting.get_sample(metric))} (n {len(setting.seeds)}{entropy})"

    regularised = [setting for setting in env.settings if not setting.is_base]
    methods = group_by(regularised, lambda setting: join_agent_labels(setting.agent_labels) + setting.suffix)
    rows: dict[str, dict[str, str]] = {}
    for method, settings in methods.items():
        if any(setting.ablation != "All" for setting in settings):
            for setting in settings:
                rows.setdefault(setting.ablation, {"Ablation": setting.ablation})[method] = format_cell(setting)
    caption = (
        f"The {env.outcomes[metric]}: mean ± standard deviation over n seeds, and entropy H. BZ sets "
        "ζ₀ to 0, CLR clears Ω after each update, EB drops the term in the loss, and SR drops the shift of the log-probs."
    )
    sorted_rows = [rows[name] for name in sorted(rows, key=lambda name: make_name_sort_key(name, ABLATIONS))]
    return Table("ablations", caption, sorted_rows, _get_ranked_columns(env, *methods))


def make_failure_table(env: EnvGroup) -> Table:
    rows = [
        {
            "Method": method,
            "Settings": str(len(settings)),
            "With a failure": str(sum(setting.count_runs("failed") > 0 for setting in settings)),
            "Fully trained": str(
                sum(setting.count_runs("finished", "empty", "copy") == len(setting.runs) for setting in settings)
            ),
            "Runs finished": str(sum(setting.count_runs("finished", "empty") for setting in settings)),
            "Failed": str(sum(setting.count_runs("failed") for setting in settings)),
            "Unfinished": str(sum(setting.count_runs("running", "interrupted", "stopped") for setting in settings)),
        }
        for method, settings in group_by(env.settings, lambda setting: setting.method).items()
    ]
    return Table("failures", "Settings and runs that trained to the end, and those that did not.", rows)


def make_excluded_runs_table(env: EnvGroup) -> Table:
    rows = [
        {
            "Setting": setting.name,
            "Seed": str(run.config.seed),
            "Status": run.status,
            "Timesteps": f"{run.metrics.values['timesteps']:,.0f}" if run.metrics.values else MISSING,
            "Why": run.note or MISSING,
            "Directory": str(run.config.run_directory),
        }
        for setting in env.settings
        for run in setting.runs
        if run.status != "finished"
    ]
    return Table("runs-not-counted", "These runs are in no mean, interval or test.", rows, for_paper=False)


def make_standings_table(round_robin: RoundRobin) -> Table:
    rows = []
    for method in round_robin.methods:
        standing = round_robin.compute_standing(method)
        combined, entropy = standing["combined"], standing["entropy"]
        rows.append(
            {"Method": method, "Opponents": str(len(round_robin.list_opponents(method))), "Seeds": str(len(combined))}
            | {"As first": format_mean_std(standing["first"]), "As second": format_mean_std(standing["second"])}
            | {"Combined": format_mean_std(combined)}
            | {"95% interval": format_estimate(estimate_mean(combined)), "Entropy": format_number(entropy.mean())}
        )
    caption = (
        f"Round robin{round_robin.suffix}: own return minus the opponent's over the last 10% of episodes, averaged over "
        "the opponents met in both orders. Mean ± standard deviation over the seeds that finished all of those matches."
    )
    return Table("round-robin", caption, rows, {"Combined": 1})


def make_env_tables(env: EnvGroup, estimates: dict[Setting, Estimates], comparisons: list[Comparison]) -> Iterator[Table]:
    yield from (make_standings_table(round_robin) for round_robin in find_round_robins(env))
    yield make_results_table(env, estimates)
    if len(env.agents) > 2:
        yield make_agent_table(env)
    if env.info_names:
        yield make_info_table(env)
    if env.cooperative:
        yield make_improvement_table(env, estimates)
    yield make_significance_table(env, comparisons)
    yield from (make_ablation_table(env, metric) for metric in env.outcomes)
    yield from (make_failure_table(env), make_excluded_runs_table(env))
