"""The flags that the installed `vllm serve` takes, read from its source.

Building vLLM's own parser takes ten seconds or more, and fails on a host where vLLM finds no
device. Reading the few files that declare the flags takes a tenth of a second. A test compares the
result with that parser. A plugin may add flags in ways that reading misses, so `parser_flags` has
the last word on a flag that seems unknown.
"""

import ast
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvconn.engines.vllm.compat.version import SUPPORTED

# The flags are declared in those of these files that exist. vLLM 0.33 moved the last one.
SOURCES = (
    "engine/arg_utils.py",
    "entrypoints/common/cli_args.py",
    "entrypoints/launchers/cli_args.py",
)
PLATFORM_PLUGINS = "vllm.platform_plugins"
PLATFORM_HOOK = "pre_register_and_update"  # vLLM hands its parser to this method of a platform.
PARSER_SECONDS = 300

# This writes the long name of each spelling to a file, with whether it takes no value.
_PARSER_SCRIPT = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
flags = {}
for spelling, action in parser._option_string_actions.items():
    long_names = [name for name in action.option_strings if name.startswith("--")]
    is_switch = action.nargs == 0
    flags[spelling] = [spelling if is_switch or not long_names else long_names[0], is_switch]
with open(sys.argv[1], "w") as file:
    json.dump(flags, file)
"""

_SWITCH_TYPES = ("bool", "bool | None")
_OPPOSITES = {"--enable-": "--disable-", "--disable-": "--enable-"}


class DeclaredFlag(NamedTuple):
    """What a spelling such as -tp stands for."""

    name: str  # The flag's long name. A switch's negation is a flag of its own.
    is_switch: bool  # Whether it takes no value.


def installed_flags() -> dict[str, DeclaredFlag] | None:
    """Return the flag for each spelling, or None unless a supported vLLM is installed."""
    folder = _package_folder("vllm")
    if folder is None or not _is_supported():
        return None
    files = [folder / name for name in SOURCES if (folder / name).exists()]
    has_opposites = b"EnableDisableAction" in (folder / "utils/argparse_utils.py").read_bytes()
    flags: dict[str, DeclaredFlag] = {}
    for file in [*files, *_platform_files()]:
        for declaration in _declarations(ast.parse(file.read_bytes())):
            flags |= declaration.spellings(has_opposites)
    return flags


def parser_flags() -> dict[str, DeclaredFlag] | None:
    """Return the flag for each spelling in vLLM's own parser, or None if it cannot be built."""
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-P", "-c", _PARSER_SCRIPT, file.name]
        try:
            subprocess.run(command, capture_output=True, timeout=PARSER_SECONDS, check=True)
        except subprocess.SubprocessError:
            return None
        return {spelling: DeclaredFlag(*flag) for spelling, flag in json.load(file).items()}


class _Declaration(NamedTuple):
    """One argument of vLLM's parser."""

    names: Sequence[str]  # The first is its long name.
    is_switch: bool
    has_negation: bool

    def spellings(self, has_opposites: bool) -> dict[str, DeclaredFlag]:
        """With `has_opposites`, --disable-x negates --enable-x, and the other way round."""
        flags = dict.fromkeys(self.names, DeclaredFlag(self.names[0], self.is_switch))
        if not self.has_negation:
            return flags
        negation = DeclaredFlag(f"--no-{self.names[0].removeprefix('--')}", is_switch=True)
        for name in self.names:
            if name.startswith("--"):
                flags[f"--no-{name.removeprefix('--')}"] = negation
            for prefix, opposite in _OPPOSITES.items():
                if has_opposites and name.startswith(prefix):
                    flags[opposite + name.removeprefix(prefix)] = negation
        return flags


def _declarations(module: ast.Module) -> Iterator[_Declaration]:
    """Yield each field of the front end's classes, and each call of `add_argument`.

    A call that names no action gets it from the type of the field that has the flag's name.
    """
    switches = set()
    for definition in module.body:
        if not isinstance(definition, ast.ClassDef):
            continue
        for field in definition.body:
            if not isinstance(field, ast.AnnAssign):
                continue
            name = "--" + ast.unparse(field.target).replace("_", "-")
            is_switch = ast.unparse(field.annotation) in _SWITCH_TYPES
            if is_switch:
                switches.add(name)
            if definition.name.endswith("FrontendArgs"):
                yield _Declaration([name], is_switch, has_negation=is_switch)

    for call in ast.walk(module):
        if not (isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "add_argument"):
            continue
        words = [str(word.value) for word in call.args if isinstance(word, ast.Constant)]
        names = [word for word in words if word.startswith("-")]
        if not names:
            continue
        names.sort(key=lambda name: not name.startswith("--"))
        action = "".join(ast.unparse(word.value) for word in call.keywords if word.arg == "action")
        if "store_true" in action:
            yield _Declaration(names, is_switch=True, has_negation=False)
        else:
            is_switch = names[0] in switches or "BooleanOptionalAction" in action
            yield _Declaration(names, is_switch, has_negation=is_switch)


def _platform_files() -> Iterator[Path]:
    """Yield the files in which a plugin for other hardware may add flags."""
    for plugin in importlib.metadata.entry_points(group=PLATFORM_PLUGINS):
        folder = _package_folder(plugin.module.partition(".")[0])
        if folder is None:
            continue
        for file in folder.rglob("*.py"):
            if PLATFORM_HOOK.encode() in file.read_bytes():
                yield file


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None or not spec.submodule_search_locations:
        return None
    return Path(spec.origin).parent


def _is_supported() -> bool:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return False
    return ".".join(version.split(".")[:2]) in SUPPORTED
