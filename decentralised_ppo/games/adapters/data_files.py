"""Find the data files that an environment reads, such as levels, maps and configs, from Python's audit events."""

import ast
import os
import re
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, product
from pathlib import Path
from typing import Any

from decentralised_ppo.games.provenance import find_user_paths

CODE_SUFFIXES = {".py", ".pyc", ".so", ".dylib"}
SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share", "/System", "~/.cache", "~/.config")
INSTALLED_PART_PATTERN = re.compile(r"(site|dist)-packages|__pycache__|.*\.(egg|dist)-info")
READ_FUNCTION_PATTERN = re.compile(r"read|load|open|parse|from_")
WRITE_MODE_PATTERN = re.compile(r"[wax][bt+]*|r[bt]?\+[bt]?")
# A file that is named but not seen to be read may be an output that is written only later in a run.
OUTPUT_NAME_PATTERN = re.compile(
    r"(?<![a-z])(cache|checkpoint|csv|dump|history|lock|log|metric|out|output|pid|record|report|result|save|stat|trace)"
    r"(s|file|dir|path)?(?![a-z])",
    re.IGNORECASE,
)


def to_path(name: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.fsdecode(name))))


def iterate_named_strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in nested `value`, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, (Mapping, list, tuple)):
        for name, child in value.items() if isinstance(value, Mapping) else ((key, child) for child in value):
            yield from iterate_named_strings(child, str(name))


def list_literals(tree: ast.AST) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def iterate_read_literals(tree: ast.AST) -> Iterator[str]:
    """Yield the strings in calls such as `open` and `read_text`, which a run may reach only after many episodes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and READ_FUNCTION_PATTERN.match(ast.unparse(node.func).rpartition(".")[2]):
            literals = list_literals(node)
            if not any(map(WRITE_MODE_PATTERN.fullmatch, literals)):
                yield from literals


def remove_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name)


class FileRecorder:
    """Records file accesses from its construction on. An audit hook cannot be removed, so use it in a short-lived process."""

    def __init__(self, env_kwargs: Mapping[str, Any]) -> None:
        self.read_paths: set[Path] = set()
        self.written_paths: set[Path] = set()
        self.listed_directories: set[Path] = set()
        self.start_time, self.is_paused = time.time(), False
        arguments = {to_path(text): key for key, text in iterate_named_strings(env_kwargs)}
        self.argument_paths = set(arguments)
        self.named_paths = {path for path, key in arguments.items() if not OUTPUT_NAME_PATTERN.search(f"{key} {path.stem}")}
        self.literals = {path.name for path in arguments}
        sys.addaudithook(self.record_event)

    def scan_sources(self, user_sources: Mapping[str, bytes], class_names: Collection[str]) -> None:
        """Collect the strings in the source, and the files that the environment's classes, `class_names`, would read."""
        for module, source in user_sources.items():
            tree = ast.parse(source)
            self.literals.update(os.path.basename(literal) for literal in list_literals(tree))
            directories = [Path.cwd(), *(path if path.is_dir() else path.parent for path in find_user_paths(module))]
            classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in class_names]
            for directory, literal in product(directories, chain.from_iterable(map(iterate_read_literals, classes))):
                self.add_named_path(directory / literal)

    def add_named_path(self, path: Path, option: str = "") -> None:
        if path.suffix not in CODE_SUFFIXES and not OUTPUT_NAME_PATTERN.search(f"{option} {path.stem}"):
            self.named_paths.add(to_path(path))

    def record_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen"):
            return
        if self.is_paused or not isinstance(arguments[0], (str, bytes, os.PathLike)):  # it may be a file descriptor
            return
        if event == "open":
            is_written = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self.written_paths if is_written else self.read_paths).add(to_path(arguments[0]))
        elif event == "os.rename":
            self.written_paths.add(to_path(arguments[1]))
        elif event == "sqlite3.connect":
            self.add_named_path(to_path(arguments[0]))
        elif event == "subprocess.Popen":
            argv = [text for argument in arguments[1] for text in os.fsdecode(argument).split("=")]
            for option, text in zip(argv, argv[1:]):
                self.add_named_path(Path(arguments[2] or "", text), option)
        elif "importlib" not in sys._getframe(1).f_code.co_filename:  # which lists every directory of sys.path
            self.listed_directories.add(to_path(arguments[0]))

    def forget_writes(self) -> None:
        """A cache that the first instance wrote is data for later ones, as it is in every later run."""
        self.written_paths.clear()
        self.start_time = time.time()

    def list_data_files(self) -> list[Path]:
        system_directories = [*map(to_path, SYSTEM_DIRECTORIES), Path(os.__file__).parent]
        read_paths = {
            path
            for path in list(self.read_paths)
            if path.suffix not in CODE_SUFFIXES
            and not any(map(INSTALLED_PART_PATTERN.fullmatch, path.parts))
            and not any(path.is_relative_to(each) and not Path.cwd().is_relative_to(each) for each in system_directories)
        }
        read_paths = set(filter(self.is_input, read_paths))
        paths = read_paths | self.named_paths | (self.read_paths & self.argument_paths)
        paths |= self.find_alternatives(read_paths - self.argument_paths)
        return sorted({path.resolve() for path in paths if self.is_input(path)})

    def is_input(self, path: Path) -> bool:
        """The time of modification shows a write by a subprocess or by compiled code."""
        is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
        return is_readable and path not in self.written_paths and not self.start_time <= path.stat().st_mtime <= time.time()

    def find_alternatives(self, read_paths: set[Path]) -> set[Path]:
        """Return the files beside `read_paths` that another episode may read: level_2.txt, if this one read level_1.txt."""
        alternatives: set[Path] = set()
        self.is_paused = True  # these listings are not the environment's
        for directory in {path.parent for path in read_paths}:
            suffixes = {path.suffix for path in read_paths if path.parent == directory}
            patterns = {remove_digits(path.name) for path in read_paths if path.parent == directory}
            is_listed = directory in self.listed_directories
            for path in (directory / name for name in next(os.walk(directory), ("", [], []))[2]):
                is_named = not self.literals.isdisjoint([path.name, path.stem])
                is_similar = path.suffix in suffixes and (is_listed or is_named) and not OUTPUT_NAME_PATTERN.search(path.stem)
                if is_similar or remove_digits(path.name) in patterns:
                    alternatives.add(path)
        self.is_paused = False
        return alternatives
