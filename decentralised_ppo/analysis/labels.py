"""Rename settings as --labels asks."""

from collections import Counter
from collections.abc import Sequence

from decentralised_ppo.analysis.groups import EnvGroup, Setting
from decentralised_ppo.analysis.players import PlayerRecord, make_training_key
from decentralised_ppo.analysis.setting_names import normalise_name
from decentralised_ppo.errors import Stop


class Labels:
    """The `OLD=NEW` arguments of --labels. OLD is a setting's name, an agent's label, or a method."""

    def __init__(self, arguments: Sequence[str] = ()) -> None:
        self.replacements: dict[str, tuple[str, str]] = {}  # NEW and its argument, by normalised OLD
        self.unused = dict.fromkeys(arguments)
        self.old_names: dict[str, None] = {}
        self.trained_names: dict[tuple, str] = {}  # by `make_training_key`
        for argument in arguments:
            # Both names may contain `=`, so every split is kept. Only one whose OLD is a real name is ever looked up.
            splits = [(argument[:index], argument[index + 1 :].strip()) for index, char in enumerate(argument) if char == "="]
            if not (splits := [(normalise_name(old), new) for old, new in splits if old.strip() and new]):
                raise Stop(f"--labels takes OLD=NEW, such as 'reco_neg=Ours', not {argument!r}")
            self.replacements |= {old: (new, argument) for old, new in splits}

    def find_replacement(self, name: str) -> str | None:
        new_name, argument = self.replacements.get(normalise_name(name), (None, ""))
        self.unused.pop(argument, None)
        return new_name

    def rename_settings(self, settings: Sequence[Setting]) -> dict[str, str]:
        """Return the new label of each agent label. A method's new name keeps the details that distinguish its settings."""
        families = {label: family for setting in settings for label, family in zip(setting.agent_labels, setting.families)}
        new_families = {family: self.find_replacement(family) or family for family in families.values()}
        label_counts, method_counts = Counter(families.values()), Counter(setting.method for setting in settings)
        new_labels = {}
        for label, family in families.items():
            is_replaced = new_families[family] != family and label_counts[family] == 1
            default = new_families[family] + ("" if is_replaced else label.removeprefix(family))
            new_labels[label] = self.find_replacement(label) or default
        for setting in settings:
            self.old_names[setting.name] = None
            by_method = self.find_replacement(setting.method) if method_counts[setting.method] == 1 else None
            setting.custom_name = self.find_replacement(setting.name) or by_method
            setting.agent_labels = [new_labels[label] for label in setting.agent_labels]
            setting.family_names = [new_families[family] for family in setting.families]
        for names in (new_labels.values(), [setting.name for setting in settings]):
            if duplicates := [name for name, count in Counter(names).items() if count > 1]:
                raise Stop(f"--labels gives two settings the name {duplicates[0]!r}; give each its own")
        self._share_names(settings)
        return new_labels

    def _share_names(self, settings: Sequence[Setting]) -> None:
        """Record the names of training runs, and give them to the same runs in an evaluation file if they stay distinct."""
        keys, config = list(map(make_training_key, settings)), settings[0].runs[0].config
        if not isinstance(config, PlayerRecord):
            self.trained_names |= {key: setting.name for key, setting in zip(keys, settings)}
            return
        names = []
        for key, setting in zip(keys, settings):
            needs_timesteps = keys.count(key) > 1 and setting.settings.get("timesteps") != "all"
            names.append(setting.name if needs_timesteps else self.trained_names.get(key, setting.name))
        if len(set(names)) == len(names) and not config.is_unfinished:
            for setting, name in zip(settings, names):
                setting.custom_name = name

    def rename_env(self, env: EnvGroup) -> None:
        """Rename the settings of `env` and its reference. Training runs must be renamed before players."""
        old_name = env.reference_name
        references = [setting for setting in env.settings if setting.name == old_name]
        new_labels = self.rename_settings(env.settings)
        env.reference_agent_label = new_labels.get(env.reference_agent_label, env.reference_agent_label)
        if references:
            env.reference_name = references[0].name
        else:  # base, or a method that is only in mixed teams
            env.reference_name = self.find_replacement(old_name) or new_labels.get(old_name, old_name)

    def check_all_used(self) -> None:
        if self.unused:
            raise Stop(f"--labels {next(iter(self.unused))!r} names none of: {'; '.join(self.old_names)}")
