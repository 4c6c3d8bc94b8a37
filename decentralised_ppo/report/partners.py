"""The verdict, tables, plots and CSV rows of a `PartnerStudy`."""

from collections.abc import Iterator
from functools import partial
from math import ceil

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from decentralised_ppo.analysis.metrics import REWARD_KINDS
from decentralised_ppo.analysis.partners import PartnerResult, PartnerStudy
from decentralised_ppo.report import style
from decentralised_ppo.report.charts import Chart, Line, split_into_panels
from decentralised_ppo.report.csv_rows import Row, make_interval_columns
from decentralised_ppo.report.dot_plots import DotPanel, draw_dots
from decentralised_ppo.report.markup import Table, format_count, format_csv, format_estimate, format_margin, format_p_value
from decentralised_ppo.report.style import Palette, Plot, wrap_text
from decentralised_ppo.report.verdict import describe_test, group_by_finding

PARTNER_TITLES = {"own": "Own partner", "strangers": "Strangers", "gap": "Gap", "greedy_gain": "Gain from greedy play"}
EXPLOITABILITY_TITLES = {"first": "Response as first", "second": "Response as second", "exploitability": "Exploitability"}


def _get_titles(study: PartnerStudy) -> dict[str, str]:
    return EXPLOITABILITY_TITLES if study.competitive else PARTNER_TITLES


def _get_metric_label(study: PartnerStudy) -> str:
    return f"Team {study.metric}" if study.metric in REWARD_KINDS else study.metric


def _describe_pool(result: PartnerResult) -> str:
    """Return who the partners of a setting that trained with a pool are, or an empty string for any other."""
    if not (result.setting.has_pool and result.stranger_setting):
        return ""
    own = "its training partners" if result.has_pool_matches else "its own agents"
    return f"its own partner is {own}, and its strangers are held-out runs of {result.stranger_setting.name}"


def _make_caption(study: PartnerStudy) -> str:
    if study.competitive:
        return (
            f"The score that a best response wins against each run, with {study.action_mode} actions. Exploitability is its "
            "mean over both agent orders. It is a lower bound, since a stronger response may exist."
        )
    pools = [f" For {result.setting.name}, {text}." for result in study.results if (text := _describe_pool(result))]
    return (
        f"{_get_metric_label(study)} with {study.action_mode} actions. Strangers are other seeds of the same setting, and the "
        f"gap is the result with strangers minus that with the own partner.{''.join(pools)}"
    )


def make_partner_verdict(study: PartnerStudy) -> dict[str, list[str]]:
    """Return the sentences by heading."""
    tests, gap_tests = study.compare_quantity(study.main_quantity), study.compare_quantity("gap")
    references, sentences = [], []
    for result in study.results:
        test, gap_test = tests.get(result.setting), gap_tests.get(result.setting)
        parts = describe_test(study.env, test) if test else []
        for quantity, title in _get_titles(study).items():
            if estimate := result.estimate_quantity(quantity):
                parts.append(f"{title.lower()} {format_estimate(estimate)}")
            if quantity == "gap" and gap_test and gap_test.p_holm is not None:
                parts[-1] += f" ({', '.join(describe_test(study.env, gap_test))})"
        parts += filter(None, [format_count(len(result.samples), "seed"), _describe_pool(result)])
        sentence = f"{result.setting.name}: {'; '.join(parts)}"
        if test:
            test.subject = "exploitability" if study.competitive else f"{study.metric} with strangers"
            sentences.append((test, sentence))
        else:
            references.append(sentence)
    return ({"Reference": references} if references else {}) | group_by_finding(study.env, sentences)


def make_partner_tables(study: PartnerStudy) -> Iterator[Table]:
    titles = _get_titles(study)
    tests = {quantity: study.compare_quantity(quantity) for quantity in titles}
    rows, test_rows = [], []
    for result in study.results:
        row = {"Setting": result.setting.name, "Seeds": str(len(result.samples))}
        for quantity, title in titles.items():
            row[title] = format_margin(result.estimate_quantity(quantity))
            test = tests[quantity].get(result.setting)
            if quantity in (study.main_quantity, "gap"):
                row["p" if study.competitive else f"p ({quantity})"] = format_p_value(test.p_holm if test else None)
            if test and test.p is not None:
                test_rows.append(
                    {"Setting": test.name, "Quantity": title, "Difference": format_estimate(test.difference)}
                    | {"p": format_p_value(test.p), "p (Holm)": format_p_value(test.p_holm)}
                )
        rows.append(row)
    method = f"against {study.env.reference_name}, by a jackknife over seeds, with Holm's correction over the settings"
    caption = f"{_make_caption(study)} Means ± half their 95% interval over seeds. p is from a test {method}."
    ranks = {"Own partner": 1, "Strangers": 1, "Exploitability": -1} if study.metric in REWARD_KINDS else {}
    yield Table("exploitability" if study.competitive else "partners", caption, rows, ranks)
    yield Table("partner-tests", f"Tests {method}. Brackets hold uncorrected 95% intervals.", test_rows)


def make_partner_rows(study: PartnerStudy) -> list[Row]:
    """Return the rows of partners.csv: one for each setting and quantity."""
    rows = []
    for quantity in _get_titles(study):
        tests = study.compare_quantity(quantity)
        for result in (result for result in study.results if quantity in result.statistics):
            test, base = tests.get(result.setting), result.setting.base
            row: Row = {"environment": study.title, "actions": study.action_mode, "metric": study.metric}
            row |= {"setting": result.setting.name, "quantity": quantity, "seeds": result.samples[quantity].count()}
            row |= make_interval_columns("mean", result.estimate_quantity(quantity))
            row |= make_interval_columns("difference", test.difference if test else None)
            row |= {"p": test and test.p, "p_holm": test and test.p_holm, "compared_with": base and base.name}
            rows.append(row | {"strangers_from": result.stranger_setting and result.stranger_setting.name})
    return rows


def _draw_seed_matrices(title: str, label: str, matrices: dict[str, pd.DataFrame], width: float | None) -> Figure:
    column_count = min(len(matrices), 2 if width == style.COLUMN_WIDTH else 4)
    row_count = ceil(len(matrices) / column_count)
    panel_width = min(2.2, (width - 0.7) / column_count) if width else 3
    title_width = style.inches_to_characters(0.75 * panel_width)
    row_height = panel_width + 0.15 * max(style.count_wrapped_lines(name, title_width) for name in matrices)
    size = width or 1.5 + panel_width * column_count, (0.2 if width else 0.6) + row_count * row_height
    figure, axes = style.make_figure("" if width else title, row_count, column_count, *size)
    values = np.concatenate([matrix.to_numpy().ravel() for matrix in matrices.values()])
    for ax, (name, matrix) in zip(axes.flat, matrices.items()):
        image = ax.pcolormesh(matrix.to_numpy(), cmap="cividis", vmin=np.nanmin(values), vmax=np.nanmax(values))
        # Seeds that would overlap are not labelled; the CSV file has their order.
        seeds = matrix.index.astype(str).tolist() if len(matrix) <= 7 * panel_width else []
        ax.set_xticks(np.arange(len(seeds)) + 0.5, seeds, rotation=90)
        ax.set_yticks(np.arange(len(seeds)) + 0.5, seeds)
        ax.set(title=wrap_text(name, title_width), ylim=(len(matrix), 0), aspect="equal")
        ax.grid(False)
    for unused in axes.flat[len(matrices) :]:
        unused.remove()
    colour_bar = figure.colorbar(image, ax=list(axes.flat[: len(matrices)]), label=wrap_text(label, 24), shrink=0.8)
    colour_bar.ax.collections[-1].set(rasterized=False, edgecolor="face")  # so that the PDF holds no image
    return figure


def _make_seed_matrix_plot(study: PartnerStudy, title: str) -> Iterator[Plot]:
    matrices = {result.setting.name: study.make_seed_matrix(result.setting) for result in study.results}
    if matrices := {name: matrix for name, matrix in matrices.items() if not matrix.empty}:
        caption = (
            f"{_get_metric_label(study)} of each seed as the first agent (rows) with each other seed (columns). The diagonal "
            "is self-play. Seeds are ordered by clustering, so a shared convention shows as a block. Blank pairs did not meet."
        )
        rows = [
            {"setting": name, "first_seed": first, "other_seed": other, study.metric: value}
            for name, matrix in matrices.items()
            for (first, other), value in matrix.stack().dropna().items()
        ]
        yield Plot(
            "seed-matrix", caption, partial(_draw_seed_matrices, title, _get_metric_label(study), matrices), format_csv(rows)
        )


def _make_entropy_plot(study: PartnerStudy, title: str, colours: Palette) -> Iterator[Plot]:
    lines = [
        Line.from_points(
            result.setting.name,
            colours[result.setting.family],
            [(result.samples["entropy"].mean(), result.estimate_quantity("strangers"))],
            seed_points=result.samples[["entropy", "strangers"]].to_numpy(),
        )
        for result in study.results
        if result.samples["entropy"].notna().all()
    ]
    if lines:
        panels = split_into_panels(f"{_get_metric_label(study)} with strangers", lines)
        caption = "Entropy at the end of training, and the result with strangers. Small dots are seeds; bars are 95% intervals."
        yield Chart(title, "Final entropy (nats)", panels, error_bars=True).to_plot("entropy-and-strangers", caption)


def make_partner_plots(study: PartnerStudy, title: str, colours: Palette) -> Iterator[Plot]:
    row_colours = {f"{each.setting.name}, n={len(each.samples)}": colours[each.setting.family] for each in study.results}
    references = [result for result in study.results if result.setting.is_root_reference]
    panels = []
    for quantity, label in _get_titles(study).items():
        reference = references[0].estimate_quantity(quantity) if len(references) == 1 else None
        estimates = [result.estimate_quantity(quantity) for result in study.results]
        samples = [result.samples[quantity] for result in study.results]
        panels.append(DotPanel(label, estimates, reference.mean if reference else None, samples))
    caption = f"{_make_caption(study)} Ticks are the n seeds, bars are 95% intervals, and the dotted line is the reference."
    draw = partial(draw_dots, title, row_colours, panels, slice(-1, None) if study.competitive else slice(2))
    yield Plot("exploitability" if study.competitive else "partners", caption, draw)
    if not study.competitive:
        yield from (*_make_seed_matrix_plot(study, title), *_make_entropy_plot(study, title, colours))
