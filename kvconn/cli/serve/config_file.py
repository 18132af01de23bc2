"""Reading the YAML file of vLLM's --config, in which each key is the name of a flag."""

import json
from pathlib import Path
from typing import NamedTuple

from kvconn.cli.serve.flags import Flag, flag_of

MAX_FILE_BYTES = 1 << 20
# These take their list as one word of JSON. Other flags take a word for each item.
JSON_LIST_KEYS = ("allowed-origins", "allowed-methods", "allowed-headers")


class Setting(NamedTuple):
    """One key of a file, with its value."""

    key: str
    value: object
    file: str

    def as_flag(self) -> Flag:
        """Return the flag that vLLM makes of it. Both true and false give a flag with no value."""
        name = f"--{self.key}"
        if isinstance(self.value, bool):
            words = [name]
        elif isinstance(self.value, list) and self.key.replace("_", "-") not in JSON_LIST_KEYS:
            words = [name, *map(as_text, self.value)]
        else:
            words = [f"{name}={as_text(self.value)}"]
        return flag_of(words)._replace(file=self.file)


def read_settings(file: str) -> list[Setting]:
    """Return a file's settings in order. An empty list sets nothing, and so is left out."""
    document = _read_yaml(file)
    if document is None:
        return []
    if not isinstance(document, dict):
        raise ValueError(f"{file} must have a line such as `max-model-len: 8192` for each flag")
    settings = []
    for key, value in document.items():
        if str(key).startswith("-"):
            raise ValueError(f"{file}: write {key} without the dashes in front")
        if key == "config":
            raise ValueError(f"{file}: one --config file cannot name another")
        if value != []:
            settings.append(Setting(str(key), value, file))
    return settings


def _read_yaml(file: str) -> object:
    try:
        import yaml
    except ImportError:
        raise ImportError("--config needs PyYAML; install kvconn with its extra [proxy]") from None

    try:
        with Path(file).expanduser().open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, so it is no --config file")
    try:
        return yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{file}, line {error.problem_mark.line + 1}: {problem}") from None
    except yaml.YAMLError:
        raise ValueError(f"{file} is not text in UTF-8; save it in that encoding") from None
    except RecursionError:
        raise ValueError(f"{file} is nested too deeply") from None


def as_text(value: object) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)  # YAML has dates, which JSON lacks.
    return str(value)
