"""The checks that the installed vLLM suits kvconn, and that it will find kvconn's connector."""

import importlib.util
import os
from collections.abc import Iterator
from importlib.metadata import entry_points

from kvconn.cli.doctor.report import FAIL, NOTE, OK, WARN, Finding, from_error
from kvconn.cli.doctor.settings import MODULE_PATH, Settings
from kvconn.engines import vllm as plugin
from kvconn.engines.vllm import compat

USE_MODULE_PATH = f'add "{MODULE_PATH}":"{plugin.__name__}" to --kv-transfer-config'


def check_vllm(settings: Settings) -> Iterator[Finding]:
    if not importlib.util.find_spec("vllm"):
        fix = "To use kvconn with vLLM, install it in vLLM's environment."
        yield Finding("vllm", NOTE, "not installed", fix)
        return
    try:
        compat.load_connector()
    except compat.UnsupportedVllm as error:
        yield from_error("vllm", error, compat.FIX)
        return
    warning = compat.untested()
    if warning:
        yield Finding("vllm", WARN, warning, compat.FIX)
    else:
        yield Finding("vllm", OK, f"vLLM {compat.installed()} has every hook that kvconn needs")
    yield from _features_off()
    yield _check_plugin(settings)


def _features_off() -> Iterator[Finding]:
    for feature in compat.features_off():
        fix = f"To have it, install vLLM {feature.since} or later."
        yield Finding("feature", NOTE, str(feature), fix, facts={"off": feature.name})
    if compat.has_runner_v1():
        fix = "vLLM's log says if it has chosen that runner, and for which setting."
        yield Finding("feature", NOTE, compat.RUNNER_V1, fix)


def _check_plugin(settings: Settings) -> Finding:
    if settings.by_path:
        return Finding("plugin", OK, f"not needed with {MODULE_PATH}")
    if not entry_points(group=plugin.PLUGINS, name=plugin.NAME):
        fix = f"Install kvconn with pip, or {USE_MODULE_PATH}."
        return Finding("plugin", FAIL, "kvconn can be imported, but is not installed", fix)
    # vLLM splits this list at commas, and does not strip spaces.
    allowed = os.environ.get("VLLM_PLUGINS", plugin.NAME).split(",")
    if plugin.NAME not in allowed:
        fix = f"Add {plugin.NAME} to that list, with commas and no spaces, or {USE_MODULE_PATH}."
        return Finding("plugin", FAIL, "VLLM_PLUGINS leaves kvconn out", fix)
    if not plugin.register():
        return Finding("plugin", FAIL, "this vLLM does not take it", f"Instead, {USE_MODULE_PATH}.")
    return Finding("plugin", OK, f'vLLM finds "kv_connector":"{plugin.NAME}"')
