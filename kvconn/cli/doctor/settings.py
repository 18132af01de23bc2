"""The settings that the doctor checks: the engines' --kv-transfer-config, and its own flags."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from kvconn.config import retired
from kvconn.config.options import Options

# These are keys of vLLM's --kv-transfer-config.
EXTRA_CONFIG = "kv_connector_extra_config"
MODULE_PATH = "kv_connector_module_path"


class Settings(NamedTuple):
    """What every check is given. It is plain data, since most checks run in another process."""

    options: Options
    by_path: bool = False  # vLLM imports the connector by its module's path, without the plugin.
    device: str | None = None  # None stands for a GPU if there is one.


def read_settings(
    config_json: str | None, flags: Mapping[str, object], device: str | None
) -> Settings:
    """Refuse what an engine would refuse. A flag that is not None wins over the JSON."""
    config = {}
    if config_json is not None:
        try:
            config = _kvconn_config(json.loads(config_json))
        except json.JSONDecodeError as error:
            raise ValueError(f"--kv-transfer-config is not JSON: {error}") from None
    from_json = _as_object(config.get(EXTRA_CONFIG, {}))
    from_flags = {name: value for name, value in flags.items() if value is not None}
    options = Options.parse(from_json | from_flags)
    return Settings(options, by_path=bool(config.get(MODULE_PATH)), device=device)


def _kvconn_config(value: object) -> dict[str, Any]:
    """Return kvconn's own config, which may be inside that of a MultiConnector."""
    config = _as_object(value)
    name = config.get("kv_connector", "kvconn")
    if name == "MultiConnector":
        for child in _child_connectors(config):
            if _as_object(child).get("kv_connector") == "kvconn":
                return _kvconn_config(child)
    if name == retired.CONNECTOR:
        raise ValueError(retired.CONNECTOR_ADVICE)
    if name != "kvconn" and not config.get(MODULE_PATH):
        raise ValueError('--kv-transfer-config has no "kv_connector":"kvconn"')
    # vLLM itself still accepts kv_port at this level.
    retired.refuse_retired(key for key in config if key != "kv_port")
    misplaced = [field.name for field in fields(Options) if field.name in config]
    if misplaced:
        raise ValueError(f'put {", ".join(misplaced)} inside "{EXTRA_CONFIG}":{{...}}')
    return config


def _child_connectors(multi_config: Mapping[str, object]) -> list[object]:
    children = _as_object(multi_config.get(EXTRA_CONFIG, {})).get("connectors")
    return children if isinstance(children, list) else []


def _as_object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("--kv-transfer-config takes a JSON object, as `vllm serve` does")
    return value
