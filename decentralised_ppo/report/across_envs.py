"""The table and plots that compare methods over all cooperative environments."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from decentralised_ppo.analysis.across_envs import AggregateResult
from decentralised_ppo.analysis.aggregate_statistics import estimate_performance_profile
from decentralised_ppo.report.charts import Chart, Line, split_into_panels
from decentralised_ppo.report.dot_plots import DotPanel, draw_dots
from decentralised_ppo.report.markup import Table, format_estimate
from decentralised_ppo.report.style import Palette, Plot

AGGREGATE_TITLE = "Across environments"
PROFILE_THRESHOLDS = np.linspace(0, 1, 51)
SUMMARY_CAPTION = "The interquartile mean (IQM) and the probability of improvement"
SCORES_CAPTION = (
    "A score is a run's final result, scaled so that each environment's worst run of these methods has 0 and its best has 1. "
    "Intervals are 95% stratified bootstrap intervals, which need three seeds in each environment and run narrow below ten."
)


def make_aggregate_table(result: AggregateResult) -> Table:
    probability_title = f"P(beats {result.reference_name})"
    rows = [
        {"Method": method.name, "Runs": str(sum(map(len, method.scores))), "IQM of scores": format_estimate(method.iqm)}
        | {probability_title: format_estimate(method.probability_of_improvement)}
        for method in result.methods
    ]
    caption = f"{SUMMARY_CAPTION} over {len(result.envs)} environments. {SCORES_CAPTION}"
    return Table("summary", caption, rows, {"IQM of scores": 1, probability_title: 1})


def make_aggregate_plots(result: AggregateResult, colours: Palette) -> Iterator[Plot]:
    method_colours = {method.name: colours[method.settings[0].family] for method in result.methods}
    dot_panels = [
        DotPanel("IQM of scores", [method.iqm for method in result.methods]),
        DotPanel(f"P(beats {result.reference_name})", [method.probability_of_improvement for method in result.methods], 0.5),
    ]
    draw_summary = partial(draw_dots, AGGREGATE_TITLE, method_colours, dot_panels, slice(2))
    yield Plot("summary", f"{SUMMARY_CAPTION}. {SCORES_CAPTION}", draw_summary)
    lines = []
    for method in result.methods:
        profile = estimate_performance_profile(method.scores, PROFILE_THRESHOLDS)
        lines.append(Line.from_points(method.name, method_colours[method.name], list(zip(PROFILE_THRESHOLDS, profile))))
    panels = split_into_panels("Share of runs above score", lines)
    chart = Chart(f"{AGGREGATE_TITLE}: performance profiles", "score", panels, y_is_fraction=True)
    yield chart.to_plot("performance-profiles", f"Performance profiles. {SCORES_CAPTION}")
