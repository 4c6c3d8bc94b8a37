"""Choose what each setting is compared with: its base, or the setting that --reference names."""

from collections.abc import Sequence

from decentralised_ppo.analysis.groups import EnvGroup, Setting
from decentralised_ppo.analysis.players import make_training_key
from decentralised_ppo.analysis.setting_names import get_conditions, normalise_name
from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.method_labels import format_method_label

# These determine the training length, the initial weights and the definition of the return.
BASELINE_MATCH_KEYS = {"total_timesteps", "init_from", "frame_skip", "clip_rewards", "adapter_rules", "composite_spaces"}
PIXEL_SCRIPT = "ppo_decentralised_pixel"  # no baseline uses pixel observations
BEST_BASE = "best_base"  # as the value of --reference


def _find_matching_names(env: EnvGroup, name: str) -> list[str]:
    """Match `name` against full names, then names without the conditions, then names also without ξ and κ."""
    labels = {setting: format_method_label(setting.settings) for setting in env.settings if not setting.has_pool}
    mixed_agents = [pair for setting in env.settings if setting.mixed for pair in zip(setting.agent_labels, setting.families)]
    mixed_only = [(label, family) for label, family in mixed_agents if label not in labels.values()]
    for aliases in (
        [(setting.name, setting.name) for setting in env.settings] + [(label, label) for label, _ in mixed_only],
        [(setting.name, label) for setting, label in labels.items()],
        [(setting.name, setting.method) for setting in env.settings] + mixed_only,
    ):
        if matches := [full_name for full_name, alias in aliases if normalise_name(alias) == normalise_name(name)]:
            return list(dict.fromkeys(matches))
    return []


def mark_references(envs: Sequence[EnvGroup], name: str | None, must_match: bool = True) -> None:
    """Set `is_reference` from the value of --reference. This reads no log, so an invalid `name` fails early."""
    if name is None or name == BEST_BASE:
        for setting in (setting for env in envs for setting in env.settings):
            setting.is_reference = setting.is_base
        return
    matches = {env: _find_matching_names(env, name) for env in envs}
    if must_match and envs and not any(matches.values()):
        valid_names = dict.fromkeys(setting.name for env in envs for setting in env.settings)
        raise Stop(f"--reference {name!r} is none of: {'; '.join(valid_names)}")
    for env, names in matches.items():
        if len(names) > 1:
            raise Stop(f"--reference {name!r} matches several settings of {env.name}; give one of: {'; '.join(names)}")
        env.reference_name = env.reference_agent_label = names[0] if names else name
        for setting in env.settings:
            if setting.name in names:
                setting.is_reference, env.reference_agent_label = True, setting.agent_labels[0]


def _find_differing_keys(setting: Setting, base: Setting) -> set[str]:
    """Only the conditions that both have are compared."""
    conditions, base_conditions = get_conditions(setting.settings), get_conditions(base.settings)
    return {name for name in conditions.keys() & base_conditions.keys() if conditions[name] != base_conditions[name]}


def _select_unique_base(bases: list[Setting]) -> Setting | None:
    if len(bases) > 1:  # ablation flags have no effect on base, so the unablated one represents them all
        bases = [base for base in bases if base.ablation == "All"]
    return bases[0] if len(bases) == 1 else None


def _find_base(setting: Setting, bases: Sequence[Setting]) -> Setting | None:
    """Return the unique base with the conditions of `setting`: the stock script's, or else that of its own script."""
    stock_bases = [base for base in bases if base.script_version.is_stock]
    if not setting.settings.get("regulariser"):  # a baseline has its own hyperparameters
        differences = {base: _find_differing_keys(setting, base) for base in stock_bases or bases}
        candidates = [
            base for base, keys in differences.items() if base.script != PIXEL_SCRIPT and not keys & BASELINE_MATCH_KEYS
        ]
        min_count = min((len(differences[base]) for base in candidates), default=0)
        return _select_unique_base([base for base in candidates if len(differences[base]) == min_count])
    if not setting.script_version.is_stock:
        candidates = [base for base in stock_bases if base.script == setting.script and not _find_differing_keys(setting, base)]
        if base := _select_unique_base(candidates):
            return base
    if setting.is_base:
        return None
    same_code = [base for base in bases if base.script_version == setting.script_version]
    conditions = get_conditions(setting.settings)
    return _select_unique_base([base for base in same_code if get_conditions(base.settings) == conditions])


def assign_bases(env: EnvGroup, reference: str | None) -> None:
    """Set the `base` or the `no_base_reason` of each setting of `env`, which must be loaded. `reference` is the flag's."""
    references = [setting for setting in env.finished_settings if setting.is_reference]
    if reference == BEST_BASE and (scores := {s: mean for s in references if (mean := s.estimate_mean("final_score"))}):
        best = max(scores, key=lambda setting: scores[setting].mean)
        references, env.reference_name, env.reference_agent_label = [best], best.name, best.agent_labels[0]
        for setting in env.settings:
            setting.is_reference = setting is best
    for setting in env.settings:
        comparable = [other for other in references if env.get_protocol(other) == env.get_protocol(setting)]
        if reference is None:
            setting.base = _find_base(setting, references)
            hint = " (--reference compares with any setting)" if references else ""
            setting.no_base_reason = f"no single base with the same other settings has finished{hint}"
        elif not references:
            setting.no_base_reason = f"no run of {env.reference_name} has finished"
        elif not comparable:
            setting.no_base_reason = f"its total_timesteps or clip_rewards is not that of {env.reference_name}"
        elif not setting.is_reference:
            setting.base = comparable[0]


def assign_evaluation_bases(evaluated: Sequence[EnvGroup], trained: Sequence[EnvGroup], reference: str | None) -> None:
    """The `evaluated` settings have the reference of the `trained` ones, whose names may show more conditions."""
    originals = {make_training_key(setting): (env, setting) for env in trained for setting in env.settings}
    unlinked = []
    for env in evaluated:
        links = {setting: originals[key] for setting in env.settings if (key := make_training_key(setting)) in originals}
        if reference is None or not links:
            unlinked.append(env)
            continue
        for setting, (original_env, original) in links.items():
            setting.is_reference, env.reference_name = original.is_reference, original_env.reference_name
        # Snapshots sort before the fully trained setting.
        env.reference_name = next((setting.name for setting in reversed(links) if setting.is_reference), env.reference_name)
    if reference == BEST_BASE and unlinked:
        raise Stop(f"--reference {BEST_BASE} needs the training runs of {unlinked[0].name}; add their directory")
    mark_references(unlinked, reference, must_match=not trained)
    for env in evaluated:
        assign_bases(env, reference)
