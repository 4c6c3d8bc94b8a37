"""The code versions behind a run: of its training script, and of a user-defined environment."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from decentralised_ppo.storage.code_hash import STOCK, is_stock

DISPLAY_DIGITS = 6
Hashes = tuple[str, ...]


@dataclass(frozen=True)
class ScriptVersion:
    """Compares equal for runs of the same code, regardless of `file_name`."""

    script: str  # the stock script's name, also for a copy of it
    code: Hashes
    file_name: str = field(compare=False)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> ScriptVersion:
        """`record` is a run's config, or a player of an evaluation file."""
        code = tuple(map(str, record["code"]))
        return cls(record["script"], code, str(record["script_name"]))

    @property
    def is_stock(self) -> bool:
        return is_stock(list(self.code))

    def format_name(self, versions: Collection[ScriptVersion]) -> str:
        """Return the file name, with the hash if it is ambiguous among `versions`. The current stock script has no name."""
        if self.is_stock:
            return "" if self.code == (STOCK,) else "+".join(self.code)
        has_stock_name = self.file_name.removesuffix(".py") in (self.script, self.script.rpartition("/")[2])
        is_ambiguous = any(other.file_name == self.file_name and other != self and not other.is_stock for other in versions)
        needs_hash = has_stock_name or is_ambiguous or len(self.code) > 1
        return f"{self.file_name}@{format_hashes(self.code)}" if needs_hash else self.file_name


def format_hashes(hashes: Hashes) -> str:
    return "+".join(digest if digest.startswith("stock-") else digest[:DISPLAY_DIGITS] for digest in hashes) or "unrecorded"


def resolve_env_versions(recorded: Iterable[Hashes]) -> dict[Hashes, Hashes]:
    """Map each run's environment hashes to a version. Empty hashes map to the only recorded version, if it is unique."""
    versions = {hashes: hashes for hashes in recorded}
    known = [hashes for hashes in versions if hashes]
    if len(known) == 1 and len(known[0]) == 1:
        versions[()] = known[0]
    return versions
