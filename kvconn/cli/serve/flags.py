"""Reading vLLM's flags as vLLM reads them, and naming the right one for a mistyped flag.

vLLM takes underscores for dashes, short names such as -tp, any unambiguous start of a name, and
`--name.key VALUE` for a part of a JSON value. Each Flag has its full name, however it was spelled.
"""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kvconn.engines.vllm.compat.flags import DeclaredFlag

# How alike two names must be, from 0 to 1, for one to be suggested for the other.
SUGGESTION_CUTOFF = 0.6
# An unknown flag that is this like one of the command's own is refused even without vLLM's list.
TYPO_CUTOFF = 0.85

# vLLM would take `--decode 2` for --decode-context-parallel-size, though it means --decoders.
_ROLE_WORDS = ("--prefill", "--decode")
_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+")


class UnknownFlagError(ValueError):
    """A flag's name is not in the list that was consulted."""


class Flag(NamedTuple):
    """One flag with its values."""

    name: str
    values: Sequence[str]
    words: Sequence[str]  # The flag and its values as vLLM is to get them.
    file: str | None = None  # The --config file that it comes from, if any.
    for_one_role: bool = False

    @property
    def is_null(self) -> bool:
        """Whether it has the value that vLLM makes of a file's null, and reads as "not set"."""
        return list(self.values) == ["None"]

    def error(self, message: str, kind: type[ValueError] = ValueError) -> ValueError:
        return kind(f"{self.file}: {message}" if self.file else message)


def is_flag(word: str) -> bool:
    """Return whether argparse takes this word for a flag rather than for a value."""
    name, _, _ = word.partition("=")
    if not name.startswith("-") or name == "-":
        return False
    return " " not in name and not _NEGATIVE_NUMBER.fullmatch(name)


def split_flags(words: Sequence[str]) -> list[Flag]:
    """Group the words into flags, whose names may still be short or abbreviated."""
    groups: list[list[str]] = []
    for word in words:
        if is_flag(word):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise ValueError(f"{word!r} is neither a flag nor a flag's value")
    return [flag_of(group) for group in groups]


def flag_of(words: Sequence[str]) -> Flag:
    """Return the flag that the first word names. The other words are its values."""
    spelled, equals, attached_value = words[0].partition("=")
    values = [attached_value, *words[1:]] if equals else words[1:]
    name = spelled.partition(".")[0].replace("_", "-")
    return Flag(name, values, words)


def last(flags: Sequence[Flag], name: str) -> Flag | None:
    """Return the flag of this name that counts, which is the last one."""
    return next((flag for flag in reversed(flags) if flag.name == name), None)


class FlagNames(NamedTuple):
    """The names that a flag can have."""

    vllm: Mapping[str, DeclaredFlag]  # vLLM's flags by their spellings.
    complete: bool  # False if those are only the few that the command itself looks at.
    own: Collection[str]  # The flags of `kvconn serve`.

    def resolve(self, flag: Flag) -> Flag:
        """Return one of vLLM's flags with its full name, or raise ValueError if it is mistyped."""
        if flag.name.startswith("-O"):  # vLLM rewrites -O3 before its parser sees it.
            return flag._replace(name="--optimization-level")
        declared = self._look_up(flag)
        if declared is None:
            self._refuse_unknown(flag)
            return flag
        if declared.is_switch and flag.values:
            raise flag.error(f"{flag.name} takes no value{self._how_to_switch(declared, flag)}")
        return flag._replace(name=declared.name)

    def negate(self, flag: Flag) -> Flag | None:
        """Return the flag that turns a switch off, or None if it is off unless it is given."""
        name = self.resolve(flag).name
        if name.startswith("--no-"):
            opposite = f"--{name.removeprefix('--no-')}"
        else:
            opposite = f"--no-{name.removeprefix('--')}"
        is_known = self.complete or name in self.vllm
        if is_known and opposite not in self.vllm:
            return None
        return flag._replace(name=opposite, words=[opposite])

    def _look_up(self, flag: Flag) -> DeclaredFlag | None:
        if flag.name in self.vllm:
            return self.vllm[flag.name]
        if flag.name in self.own:
            raise flag.error(f"{flag.name} is a flag of kvconn serve, not of one role's engines")
        if flag.name[:2] in self.vllm:  # A value may follow a letter directly, as in -qfp8.
            return self.vllm[flag.name[:2]]

        spellings = [name for name in self.vllm if name.startswith(flag.name)]
        if len(spellings) == 1 and flag.name not in _ROLE_WORDS:
            return self.vllm[spellings[0]]
        candidates = {*spellings, *(name for name in self.own if name.startswith(flag.name))}
        if not candidates:
            return None
        nearest = difflib.get_close_matches(flag.name, candidates, cutoff=0)
        raise flag.error(_no_such_flag(flag.name, nearest), UnknownFlagError)

    def _refuse_unknown(self, flag: Flag) -> None:
        """Raise ValueError for a flag that is in neither list, unless vLLM may still know it."""
        if self.complete:
            names = {*self.vllm, *self.own}
            cutoff = SUGGESTION_CUTOFF
        else:
            names = {*self.own}
            cutoff = TYPO_CUTOFF
        short_name = flag.name.removeprefix("-")
        if short_name in self.vllm:  # As in --tp.
            nearest = [self.vllm[short_name].name]
        else:
            nearest = difflib.get_close_matches(flag.name.lower(), names, n=1, cutoff=cutoff)
        if self.complete or nearest:
            raise flag.error(_no_such_flag(flag.name, nearest), UnknownFlagError)

    def _how_to_switch(self, declared: DeclaredFlag, flag: Flag) -> str:
        if flag.file:
            return "; write true or false, without quotes"
        negation = f"--no-{declared.name.removeprefix('--')}"
        return f"; its opposite is {negation}" if negation in self.vllm else ""


def _no_such_flag(name: str, nearest: Sequence[str]) -> str:
    if not nearest:
        return f"there is no flag {name}; see `kvconn serve --help` and `vllm serve --help=all`"
    return f"there is no flag {name}; did you mean {' or '.join(nearest)}?"
