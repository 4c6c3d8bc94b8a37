"""The sweep's command: it plans a study, snapshots its code, and trains it on this machine or on Slurm."""

import io
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from decentralised_ppo.common.cpu_count import count_usable_cores, get_default_thread_count
from decentralised_ppo.common.progress_bar import tqdm
from decentralised_ppo.errors import Stop, command, logger
from decentralised_ppo.policies.script_loading import ROOT
from decentralised_ppo.storage.migrations import get_former_env_id
from decentralised_ppo.sweep.argv import group_arguments
from decentralised_ppo.sweep.directory_names import sanitise_file_name
from decentralised_ppo.sweep.flags import Args, parse_args
from decentralised_ppo.sweep.local import divide_cores, run_locally
from decentralised_ppo.sweep.plan import Plan
from decentralised_ppo.sweep.pool import Job, list_gpu_names
from decentralised_ppo.sweep.slurm import check_cluster, run_on_slurm


def get_study_directory(args: Args) -> Path:
    if args.out:
        return args.out.expanduser()
    paths = [
        Path("studies", sanitise_file_name(f"{args.study}_{env_id}")) for env_id in (args.env, get_former_env_id(args.env))
    ]
    return next(filter(Path.exists, paths), paths[0])


def log_next_steps(study_directory: Path, tensorboard_directory: Path) -> None:
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    script = "plot_results.py" if Path.cwd() == ROOT else ROOT / "plot_results.py"  # a wheel installs it beside the package
    if str(study_directory).startswith("-"):  # it would be parsed as a flag
        study_directory, tensorboard_directory = study_directory.absolute(), tensorboard_directory.absolute()
    report_command = [python, script, study_directory, "--out", study_directory / "report"]
    logger.warning(f"For the curves: {shlex.join(['tensorboard', '--logdir', str(tensorboard_directory)])}")
    logger.warning(f"For the report: {shlex.join(map(str, report_command))}")


def log_disk_usage(plan: Plan, existing_directory: Path) -> None:
    file_sizes, total_bytes = {}, 0.0
    for run_directory, (variant, _) in plan.runs.items():
        trainer = variant.trainer
        key = run_directory.parents[1], trainer  # the regulariser does not change the networks
        if key not in file_sizes:
            file_sizes[key] = trainer.call_inspector(trainer.inspector.estimate_file_sizes, variant.argv)
        total_bytes += variant.estimate_disk_usage(file_sizes[key])
    total, free = (tqdm.format_sizeof(count, "B") for count in (total_bytes, shutil.disk_usage(existing_directory).free))
    logger.warning(f"Expect about {total} of disk in all; {free} is free.")


def list_usable_gpus(plan: Plan) -> list[str]:
    given = group_arguments(plan.shared_argv)
    device_flags = [given[name][0].replace("_", "-") for name in ("cuda", "cuda_graphs") if name in given]
    gpus = [] if "--no-cuda" in device_flags else list_gpu_names(plan.trainers[0].inspector.count_gpus())
    if not gpus and {"--cuda", "--cuda-graphs"}.intersection(device_flags):
        raise Stop("--cuda and --cuda-graphs need a working GPU, and none is in use; leave them out to train on the CPU")
    return gpus


def allocate_cores(args: Args, run_count: int, gpu_count: int, requested_threads: int | None) -> tuple[int, int]:
    """Return the number of concurrent runs, and the thread count of each."""
    core_count = count_usable_cores()
    requested_jobs = args.jobs or (core_count if args.mps else None)  # the pool measures how many of those fit on a GPU
    jobs, threads = divide_cores(run_count, core_count, gpu_count, requested_jobs, requested_threads)
    if args.jobs and jobs < min(args.jobs, run_count):
        logger.warning(f"warning: --jobs {args.jobs} is more than {core_count} cores can serve, so it is lowered to {jobs}")
    return jobs, requested_threads or min(threads, get_default_thread_count())


def make_runs(plan: Plan, extra_argv: Sequence[str]) -> list[Job]:
    runs = []
    for path, (variant, seed) in plan.runs.items():
        run_command = variant.trainer.build_command(*variant.argv, "--seed", str(seed))
        run_command += [*extra_argv, "--run-dir", str(path.absolute())]
        runs.append(Job(path.absolute(), tuple(run_command), variant.update_count * variant.batch_size, variant.memory_key))
    return runs


def run_study(args: Args, shared_argv: list[str]) -> int:
    study_directory = get_study_directory(args)
    existing_path = next(filter(Path.exists, (study_directory, *study_directory.absolute().parents)))
    if not existing_path.is_dir():
        raise Stop(f"--out {study_directory}: {existing_path} is not a directory")
    if study_directory.resolve() == ROOT:
        raise Stop(f"--out {study_directory} holds the training scripts themselves; give the study a directory of its own")
    given = group_arguments(shared_argv)
    if args.slurm:
        if "cuda" not in given and given.get("cuda_graphs") != ["--cuda-graphs"]:
            # A job must use the GPU that it asks for, and no other.
            shared_argv = [*shared_argv, "--cuda" if args.cluster.has_gpus() else "--no-cuda"]
        if not args.dry_run:
            check_cluster(study_directory)

    # Standard output is reserved for a dry run's commands, and environments print as they load.
    with ExitStack() as exit_stack, redirect_stdout(sys.stdout if "help" in given else sys.stderr):
        plan = Plan(args, shared_argv, study_directory, exit_stack)
        requested_threads = plan.variants[0].config["options"]["threads"] if "threads" in given else None
        if args.slurm:
            cluster = args.cluster.with_mps_defaults(requested_threads) if args.mps else args.cluster
            threads = cluster.get_thread_count(requested_threads)
        else:
            gpus = list_usable_gpus(plan)
            if args.mps and not gpus:
                logger.warning("note: --mps does nothing here, since no GPU is in use.")
            jobs, threads = allocate_cores(args, len(plan.runs), len(gpus), requested_threads)
        runs = make_runs(plan, [] if requested_threads else ["--threads", str(threads)])
        seed_count, finished_count = len({seed for _, seed in plan.runs.values()}), sum(run.is_finished() for run in runs)
        counts = f"settings × seeds = {len(runs) // seed_count} × {seed_count} = {len(runs)} runs, {finished_count} finished"
        logger.warning(f"Study in {study_directory}: {counts}.")
        if args.dry_run:
            log_disk_usage(plan, existing_path)
        else:
            plan.write_study()

    status = 0
    if args.dry_run:
        print(*(shlex.join(run.command) for run in runs), sep="\n", flush=True)
    elif args.slurm:
        status = run_on_slurm(runs, study_directory, cluster, args.jobs, threads, args.mps)
    else:
        status = run_locally(runs, jobs, threads, gpus, args.mps and bool(gpus), not args.jobs)
    log_next_steps(study_directory, plan.tensorboard_directory)
    return status


@command
def main(argv: Sequence[str] | None = None) -> int:
    try:
        return run_study(*parse_args(list(sys.argv[1:] if argv is None else argv)))
    except BrokenPipeError:  # as in --dry-run | head
        sys.stdout = io.StringIO()  # or Python tries to flush it again as it exits
        raise
    except OSError as error:
        raise Stop(error) from error
