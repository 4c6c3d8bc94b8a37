"""Assemble the contents of a report's files in memory."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import jinja2
import matplotlib.style

from decentralised_ppo.analysis.across_envs import compare_across_envs
from decentralised_ppo.analysis.comparisons import compare_settings, compute_estimates
from decentralised_ppo.analysis.crossplay import CrossPlay
from decentralised_ppo.analysis.groups import EnvGroup
from decentralised_ppo.analysis.labels import Labels
from decentralised_ppo.analysis.partners import PartnerStudy
from decentralised_ppo.analysis.round_robin import find_round_robins
from decentralised_ppo.report import csv_rows, paper, partners
from decentralised_ppo.report.across_envs import AGGREGATE_TITLE, make_aggregate_plots, make_aggregate_table
from decentralised_ppo.report.crossplay_tables import make_crossplay_tables
from decentralised_ppo.report.curves import make_curve_plots, make_snapshot_plots
from decentralised_ppo.report.dot_plots import make_dot_plots
from decentralised_ppo.report.heatmaps import make_crossplay_plots, make_round_robin_plot
from decentralised_ppo.report.markup import Table, format_csv
from decentralised_ppo.report.sensitivity import make_sensitivity_plots
from decentralised_ppo.report.style import RC_PARAMS, Palette, Plot, make_palette
from decentralised_ppo.report.tables import make_env_tables, make_headline_table
from decentralised_ppo.report.verdict import make_verdict


@dataclass
class Section:
    title: str
    verdict: dict[str, list[str]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    images: list[tuple[str, str]] = field(default_factory=list)  # caption, base64-encoded PNG


@dataclass
class Report:
    for_paper: bool
    sections: list[Section] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    used_stems: set[str] = field(default_factory=set)
    paper_floats: list[str] = field(default_factory=list)
    oversized_figures: list[str] = field(default_factory=list)  # omitted from paper/

    def reserve_stem(self, kind: str, prefix: str, name: str) -> str:
        """Return a file stem that is valid on any file system and unique among the files of `kind`."""
        slug = re.sub(r"[^a-z0-9_]+", "-", f"{prefix[:80]}-{name[:80]}".lower()).strip("-")
        candidates = chain([slug], (f"{slug}-{number}" for number in count(2)))
        stem = next(candidate for candidate in candidates if f"{kind}/{candidate}" not in self.used_stems)
        self.used_stems.add(f"{kind}/{stem}")
        return stem

    def add_paper_file(self, float_type: str, name: str, content: bytes, caption: str) -> None:
        self.files[f"paper/{name}"] = content
        self.paper_floats.append(paper.format_float(float_type, name, caption))

    def add_paper_table(self, title: str, stem: str, table: Table) -> None:
        for part, (float_type, latex) in enumerate(paper.render_table(table), start=1):
            name = f"{stem}-part{part}.tex" if part > 1 else f"{stem}.tex"
            self.add_paper_file(float_type, name, latex.encode(), f"{title}. {table.caption}")

    def add_paper_figures(self, title: str, stem: str, plot: Plot) -> None:
        for size, width in paper.FIGURE_WIDTHS.items():
            if pdf := paper.render_figure(plot, width):
                float_type = "figure" if size == "column" else "figure*"
                self.add_paper_file(float_type, f"{stem}-{size}.pdf", pdf, f"{title}. {plot.caption}")
            else:
                self.oversized_figures.append(f"{stem}-{size}.pdf")

    def add_section(self, section: Section, prefix: str, tables: Iterable[Table], plots: Iterable[Plot]) -> None:
        self.sections.append(section)
        for table in (table for table in tables if table.rows):
            section.tables.append(table)
            stem = self.reserve_stem("table", prefix, table.name)
            self.files |= {f"tables/{stem}.md": table.to_markdown().encode(), f"tables/{stem}.tex": table.to_latex().encode()}
            if self.for_paper and table.for_paper:
                self.add_paper_table(section.title, stem, table)
        for plot in plots:
            png, pdf = plot.render_for_screen()
            section.images.append((plot.caption, base64.b64encode(png).decode()))
            stem = self.reserve_stem("figure", prefix, plot.name)
            self.files |= {f"figures/{stem}.png": png, f"figures/{stem}.pdf": pdf}
            if plot.csv:
                self.files[f"curves/{stem}.csv"] = plot.csv.encode()
            if self.for_paper and plot.for_paper:
                self.add_paper_figures(section.title, stem, plot)


def _add_envs(report: Report, envs: Sequence[EnvGroup], colours: Palette) -> None:
    summary_rows, length_counts = [], Counter(env.title for env in envs)
    for env in envs:
        estimates = {setting: compute_estimates(env, setting) for setting in env.finished_settings}
        comparisons = compare_settings(env)
        summary_rows += csv_rows.make_summary_rows(env, estimates, comparisons)
        first, *others = (setting.settings for setting in env.settings)
        shared_settings = {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}
        plots = chain(
            (make_round_robin_plot(env, round_robin) for round_robin in find_round_robins(env)),
            make_dot_plots(env, estimates, colours),
            make_sensitivity_plots(env, colours),
            make_curve_plots(env, colours),
        )
        # File names include the training length only if the environment has several.
        prefix = env.title + (f"-first-{env.up_to}" if env.up_to and length_counts[env.title] > 1 else "")
        if report.for_paper and estimates:
            stem = report.reserve_stem("table", prefix, "headline")
            report.add_paper_table(env.name, stem, make_headline_table(env, comparisons))
        section = Section(env.name, make_verdict(env, comparisons), shared_settings)
        report.add_section(section, prefix, make_env_tables(env, estimates, comparisons), plots)
    if envs:
        report.files["summary.csv"] = format_csv(summary_rows).encode()
        report.files["runs.csv"] = format_csv(csv_rows.make_run_rows(envs)).encode()


def _add_aggregates(report: Report, envs: Sequence[EnvGroup], colours: Palette) -> None:
    if result := compare_across_envs(envs):
        section = Section(AGGREGATE_TITLE, metadata={"environments": "; ".join(env.name for env in result.envs)})
        report.add_section(section, "across-games", [make_aggregate_table(result)], make_aggregate_plots(result, colours))
        report.files["across-games.csv"] = format_csv(csv_rows.make_aggregate_rows(result)).encode()
        report.files["across-games-scores.csv"] = format_csv(csv_rows.make_score_rows(result)).encode()


def _add_partner_studies(report: Report, studies: Sequence[PartnerStudy], colours: Palette) -> None:
    for study in studies:
        subject = "exploitability" if study.competitive else "own partner and strangers"
        title = f"{study.title}: {subject} ({study.action_mode})"
        metadata = {"files": "; ".join(str(file.path) for file in study.files)}
        section = Section(title, partners.make_partner_verdict(study), metadata)
        tables, plots = partners.make_partner_tables(study), partners.make_partner_plots(study, title, colours)
        report.add_section(section, f"{study.title[:70]}-{study.action_mode}", tables, plots)
    if rows := [row for study in studies for row in partners.make_partner_rows(study)]:
        report.files["partners.csv"] = format_csv(rows).encode()


def _add_evaluations(report: Report, evaluations: Sequence[CrossPlay], colours: Palette, labels: Labels) -> None:
    for title, plots in make_snapshot_plots(evaluations, colours, labels).items():
        report.add_section(Section(f"{title}: evaluation against timesteps"), title, [], plots)
    for crossplay in evaluations:
        section = Section(f"{crossplay.title}: {crossplay.kind}", metadata={"file": crossplay.path})
        report.add_section(section, crossplay.title, make_crossplay_tables(crossplay), make_crossplay_plots(crossplay))
    if rows := [row for crossplay in evaluations for row in csv_rows.make_evaluation_rows(crossplay)]:
        report.files["evaluations.csv"] = format_csv(rows).encode()


def build_report(
    envs: Sequence[EnvGroup],
    evaluations: Sequence[CrossPlay],
    studies: Sequence[PartnerStudy],
    labels: Labels,
    warnings: Sequence[str],
    for_paper: bool,
) -> Report:
    for env in [*envs, *(study.env for study in studies)]:
        labels.rename_env(env)
    for crossplay in evaluations:
        labels.rename_settings(crossplay.settings)
    labels.check_all_used()
    report = Report(for_paper)
    settings = [setting for env in envs for setting in env.settings]
    settings += [setting for each in evaluations for player, setting in each.setting_by_player.items() if player.is_trained]
    colours = make_palette(family for setting in settings for family in setting.families)
    with matplotlib.style.context(["default", RC_PARAMS]):
        _add_envs(report, envs, colours)
        _add_aggregates(report, envs, colours)
        _add_partner_studies(report, studies, colours)
        _add_evaluations(report, evaluations, colours, labels)
    if report.paper_floats:
        report.files["paper/preview.tex"] = paper.format_preview(report.paper_floats).encode()
    loader = jinja2.PackageLoader("decentralised_ppo.report", ".")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html.jinja")
    report.files["report.html"] = template.render(sections=report.sections, warnings=warnings).encode()
    return report
