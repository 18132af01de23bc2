"""The engines' settings, from their JSON and from flags."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from kvconn.config import retired
from kvconn.config.options import Options

EXTRA = "kv_connector_extra_config"
MODULE = "kv_connector_module_path"


class Settings(NamedTuple):
    typed: dict[str, Any]  # the options, as the public classes take them
    by_path: bool = False  # vLLM imports the connector without the plugin
    device: str | None = None

    @property
    def options(self) -> Options:
        return Options.parse(self.typed)

    def without(self, *prefixes: str) -> "Settings":
        kept = {key: value for key, value in self.typed.items() if not key.startswith(prefixes)}
        return self._replace(typed=kept)


def read_settings(text: str | None, flags: Mapping[str, Any], device: str | None) -> Settings:
    """A flag wins over the JSON."""
    try:
        config = _kvconn_part(json.loads(text)) if text is not None else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"--kv-transfer-config is not JSON: {error}") from None
    typed = _object(config.get(EXTRA, {})) | {k: v for k, v in flags.items() if v is not None}
    Options.parse(typed)
    return Settings(typed, bool(config.get(MODULE)), device)


def _kvconn_part(value: Any) -> dict[str, Any]:
    config = _object(value)
    name = config.get("kv_connector", "kvconn")
    if name == "MultiConnector":
        children = _object(config.get(EXTRA, {})).get("connectors")
        for child in children if isinstance(children, list) else ():
            if _object(child).get("kv_connector") == "kvconn":
                return _kvconn_part(child)
    if name == retired.CONNECTOR:
        raise ValueError(retired.CONNECTOR_ADVICE)
    if name != "kvconn" and not config.get(MODULE):
        raise ValueError('--kv-transfer-config has no "kv_connector":"kvconn"')
    retired.refuse_retired(key for key in config if key != "kv_port")  # vLLM still takes that one
    if misplaced := [field.name for field in fields(Options) if field.name in config]:
        raise ValueError(f'put {", ".join(misplaced)} inside "{EXTRA}":{{...}}')
    return config


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("--kv-transfer-config takes a JSON object, as `vllm serve` does")
    return value
