"""Turn run directories into figures, tables and a report: python plot_results.py DIR [DIR ...] --out OUT"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from decentralised_ppo.analysis.crossplay import CrossPlay, read_crossplay
from decentralised_ppo.analysis.groups import EnvGroup
from decentralised_ppo.analysis.inputs import find_inputs
from decentralised_ppo.analysis.labels import Labels
from decentralised_ppo.analysis.metrics import REWARD_KINDS
from decentralised_ppo.analysis.partners import find_partner_studies
from decentralised_ppo.analysis.sides import COMPETITIVE
from decentralised_ppo.analysis.study import StudyLoader
from decentralised_ppo.command_line import read_flags
from decentralised_ppo.errors import Stop, command, logger
from decentralised_ppo.report.build import build_report
from decentralised_ppo.report.output import check_output_directory, write_report


@dataclass
class Args:
    """Find runs, group them by their settings, and write figures, tables, summary.csv and report.html."""

    dirs: Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="DIR [DIR ...]")]
    """directories to search for runs and evaluation*.json files, or such files themselves"""
    out: Path = Path("report")
    """the output directory; an earlier report there is replaced, and other files are left alone"""
    alpha: float | None = None
    """the curves' smoothing, above 0 and at most 1 (unsmoothed); by default 80 / episodes, at most 0.1"""
    competitive: tuple[str, ...] = ()
    """further env ids to judge by distance, not team return; Pong, Boxing and zero-sum environments always are"""
    sides: tuple[str, ...] = ()
    """further env ids to judge by each side's return; those with opposed roles, such as Simple Tag, always are"""
    reference: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """the setting to compare all others with: its name, a method as in reco_neg, or best_base; by default each one's base"""
    metric: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """what to judge by: return, score, length, entropy or info_KEY; by default the return, or with shaping the score"""
    labels: Annotated[tuple[str, ...], tyro.conf.arg(metavar="OLD=NEW ...")] = ()
    """new names for settings or methods in every figure and table, such as 'reco_neg=Ours'"""
    paper: bool = False
    """also write paper/, with figures and tables that fit a two-column article"""
    skip_damaged: bool = False
    """list unreadable files in the report and continue, instead of stopping at the first"""


def check_metric(metric: str | None, envs: Sequence[EnvGroup], evaluations: Sequence[CrossPlay]) -> None:
    if metric and not any(env.metric == metric for env in envs) and not any(each.requested_metric for each in evaluations):
        names = [*REWARD_KINDS, "length", *(name for env in envs for seed in env.seeds for name in seed.update_metric_names)]
        names += [name for env in envs for name in env.info_names]
        names += [name for evaluation in evaluations for name in evaluation.info_names]
        raise Stop(
            f"--metric {metric!r} is not in every seed of any setting; the inputs have {', '.join(dict.fromkeys(names))}"
        )


def generate_report(args: Args) -> None:
    if not args.dirs:
        raise Stop("give at least one directory of runs")
    if args.alpha is not None and not 0 < args.alpha <= 1:
        raise Stop(f"--alpha must be above 0 and at most 1, not {args.alpha}")
    labels, inputs = Labels(args.labels), find_inputs(args.dirs)
    check_output_directory(args.out, ["report.html", "summary.csv", "runs.csv"])  # before any log is read
    loader = StudyLoader(args.alpha, COMPETITIVE + args.competitive, args.skip_damaged, args.sides, args.reference, args.metric)
    envs = loader.load(inputs.runs, every_length=True)
    sided = [*args.sides, *(env.env_id for env in envs if env.sides)]  # an evaluation has too little data to detect sides
    evaluations = []
    for path in inputs.evaluations:
        with loader.handle_read_errors():
            evaluations.append(read_crossplay(path, loader.competitive, sided, args.metric))
    check_metric(args.metric, envs, evaluations)
    for warning in loader.warnings:
        logger.warning(f"warning: {warning}")
    if not envs and not evaluations:
        raise Stop("nothing could be read")
    studies = find_partner_studies(evaluations, envs, args.reference)
    report = build_report(envs, evaluations, studies, labels, loader.warnings, args.paper)
    write_report(args.out, report.files)
    for section in report.sections:
        origin = f" from {section.metadata['file']}" if "file" in section.metadata else ""
        print(section.title if section.verdict else f"{section.title}{origin} is in the report")
        for heading, sentences in section.verdict.items():
            print(f"  {heading}:", *sentences, sep="\n    ")
    if report.oversized_figures:
        print(f"Not in paper/, since they hold too many settings for their width: {', '.join(report.oversized_figures)}")
    print(f"Report: {args.out / 'report.html'}")


@command
def main(argv: Sequence[str] | None = None) -> int:
    generate_report(read_flags(Args, argv))
    return 0


if __name__ == "__main__":
    sys.exit(main())
