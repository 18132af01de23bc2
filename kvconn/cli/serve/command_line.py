"""Sorting the command line and its --config files into the command's own flags and each role's.

As in vLLM, the last use of a flag counts, and a file comes before the command line. An engine gets
its flags in this order:

    1. the file of --config
    2. the file of a --config in --prefill-flags or --decode-flags
    3. the command line
    4. --prefill-flags or --decode-flags

A model that is named first, without a flag, wins over all of them.
"""

import argparse
from collections.abc import Sequence

from kvconn.cli.serve import plan, refusals
from kvconn.cli.serve.children import say
from kvconn.cli.serve.config_file import Setting, as_text, read_settings
from kvconn.cli.serve.flags import Flag, FlagNames, UnknownFlagError, is_flag, last, split_flags
from kvconn.engines.vllm.compat.flags import DeclaredFlag, installed_flags, parser_flags

CONFIG_FLAG = "--config"
MODEL_FLAG = "--model"

# Where vLLM's own list is not to be had, the command still knows the flags that it looks at.
_KNOWN_OPTIONS = (
    CONFIG_FLAG,
    MODEL_FLAG,
    *plan.FLAGS_READ,
    *refusals.REFUSED_OPTIONS,
    *refusals.TLS_OPTIONS,
    refusals.API_SERVERS_FLAG,
    refusals.ENCODER_CACHE_FLAG,
)
_KNOWN_SWITCHES = (*refusals.REFUSED_SWITCHES, refusals.TLS_SWITCH)
_KNOWN_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-asc": refusals.API_SERVERS_FLAG,
    "--device-memory-utilization": plan.MEMORY_FLAG,
}


class CommandLine:
    """All that the user typed, with the settings of the files that it names."""

    def __init__(
        self,
        parser: argparse.ArgumentParser,
        words: Sequence[str],
        unknown_words: Sequence[str],
        files: Sequence[str],
    ) -> None:
        """`parser` has the command's own flags, and did not know `unknown_words` of `words`."""
        self.args = parser.parse_args([])  # The values of the command's own flags.
        self.names = _flag_names([f"--{name.replace('_', '-')}" for name in vars(self.args)])
        self._parser = parser
        self._model = None
        if unknown_words and not is_flag(unknown_words[0]):
            self._model, *unknown_words = unknown_words

        self._settings = []
        for setting in _read_only_file(files):
            if setting.as_flag().name in self.names.own:
                self._set_own(_own_words(setting), setting.as_flag())
            else:
                self._settings.append(setting)
        self._file_stores = self.args.store
        self._file_option_count = len(self.args.option)
        self.args.store = []
        parser.parse_known_args(words, self.args)
        self._flags = []
        for flag in split_flags(unknown_words):
            if flag.name in self.names.own:  # The parser does not take underscores for dashes.
                self._set_own([flag.name, *flag.values], flag)
            else:
                self._flags.append(flag)

    def store_urls(self) -> list[str]:
        """Return the tiers of the store. The command line's replace the file's, and do not add.

        As `--store` wins over the option `store`, it does so even from the file.
        """
        options = self.args.option
        count = self._file_option_count
        typed = [value for key, value in options[count:] if key == "store"]
        in_file = [value for key, value in options[:count] if key == "store"]
        flags = [url for url in self.args.store or self._file_stores if url]
        return flags or typed or in_file

    def engine_group(self, role: str) -> plan.EngineGroup:
        """Return what was asked for in one role. Raise ValueError for a flag that cannot work."""
        try:
            return self._read_group(role)
        except UnknownFlagError as error:
            # A plugin or a newer vLLM may have added the flag. Only vLLM's parser knows, slowly.
            say(f"It seems that {error}\nChecking with vLLM, which takes a while. Ctrl-C stops.")
            flags = parser_flags()
            if flags is None:
                raise
        self.names = FlagNames({**flags, **self.names.vllm}, complete=True, own=self.names.own)
        return self._read_group(role)

    def _read_group(self, role: str) -> plan.EngineGroup:
        role_flags = split_flags(getattr(self.args, f"{role}_flags"))
        files = [_only_value(flag) for flag in role_flags if flag.name == CONFIG_FLAG]
        role_settings = _read_only_file(files)
        role_flags = [flag for flag in role_flags if flag.name != CONFIG_FLAG]
        self._check_model_is_named([*self._flags, *role_flags], [*self._settings, *role_settings])

        flags = [
            *self._flags_of(self._settings),
            *_for_one_role(self._flags_of(role_settings)),
            *map(self.names.resolve, self._flags),
            *_for_one_role([self.names.resolve(flag) for flag in role_flags]),
        ]
        for flag in flags:
            refusals.check_not_refused(flag, tls=self.args.ssl_certfile is not None)
        return plan.EngineGroup(
            role=role,
            engines=getattr(self.args, f"{plan.ENGINE_NAMES[role]}s"),
            tp=getattr(self.args, f"{role}_tp"),
            model=self._model_among(flags),
            flags=[flag for flag in flags if _goes_to_engines(flag)],
        )

    def _set_own(self, words: Sequence[str], flag: Flag) -> None:
        try:
            _, extra_words = self._parser.parse_known_args(words, self.args)
        except argparse.ArgumentError as error:
            raise flag.error(str(error)) from None
        if extra_words:
            raise flag.error(f"{flag.name} has too many values")

    def _flags_of(self, settings: Sequence[Setting]) -> list[Flag]:
        flags = []
        for setting in settings:
            if setting.value is not False:
                flags.append(self.names.resolve(setting.as_flag()))
            elif negation := self.names.negate(setting.as_flag()):
                flags.append(negation)
        return flags

    def _check_model_is_named(self, flags: Sequence[Flag], settings: Sequence[Setting]) -> None:
        """This comes first, since a model that is named too late looks like a flag's value."""
        flags = [*flags, *(setting.as_flag() for setting in settings)]
        if self._model is not None or last(flags, MODEL_FLAG):
            return
        for flag in flags:  # The cause may be a mistyped --config or --model.
            self.names.resolve(flag._replace(values=()))
        raise ValueError(
            "name the model first, as in `kvconn serve MODEL [flags]`, or in a --config file"
        )

    def _model_among(self, flags: Sequence[Flag]) -> str:
        flag = last(flags, MODEL_FLAG)
        if flag is None or (flag.file and self._model is not None):
            return str(self._model)
        if self._model is not None:
            raise ValueError(f"the model is named twice: as {self._model}, and with {MODEL_FLAG}")
        return _only_value(flag)


def _flag_names(own: Sequence[str]) -> FlagNames:
    installed = installed_flags()
    if installed:
        return FlagNames(installed, complete=True, own=own)
    known = {name: DeclaredFlag(name, is_switch=False) for name in _KNOWN_OPTIONS}
    known |= {name: DeclaredFlag(name, is_switch=True) for name in _KNOWN_SWITCHES}
    known |= {alias: known[name] for alias, name in _KNOWN_ALIASES.items()}
    return FlagNames(known, complete=False, own=own)


def _read_only_file(files: Sequence[str]) -> list[Setting]:
    if len(files) > 1:
        raise ValueError(f"{CONFIG_FLAG} is given twice, and vLLM takes only one file")
    return read_settings(files[0]) if files else []


def _own_words(setting: Setting) -> list[str]:
    """Return the words that give one of the command's own flags the value of this setting."""
    flag = setting.as_flag()
    if setting.value is None or setting.value is False:
        return []
    if setting.value is True:
        return [flag.name]
    if flag.name.endswith("-flags") and isinstance(setting.value, dict):
        raise flag.error(f"write flags as text, as in `{setting.key}: --max-num-seqs 8`")
    if flag.name == "--store":
        return [f"--store={url}" for url in flag.values]
    if flag.name != "--option":
        return [f"{flag.name}={' '.join(flag.values)}"]
    if isinstance(setting.value, dict):
        return [f"--option={key}={as_text(value)}" for key, value in setting.value.items()]
    return [f"--option={value}" for value in flag.values]


def _only_value(flag: Flag) -> str:
    if len(flag.values) != 1:
        raise flag.error(f"{flag.name} takes one value")
    return flag.values[0]


def _for_one_role(flags: Sequence[Flag]) -> list[Flag]:
    return [flag._replace(for_one_role=True) for flag in flags]


def _goes_to_engines(flag: Flag) -> bool:
    """The model goes in front instead. A refused flag gets here only if it is null."""
    return flag.name != MODEL_FLAG and flag.name not in refusals.REFUSED_OPTIONS
