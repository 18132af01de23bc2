"""Checks that vLLM suits kvconn, and will find it."""

import importlib.util
import os
from collections.abc import Iterator
from importlib.metadata import entry_points

from kvconn.cli.doctor.findings import FAIL, NOTE, OK, WARN, Finding, failure
from kvconn.cli.doctor.settings import MODULE, Settings
from kvconn.engines import vllm as plugin
from kvconn.engines.vllm import compat

BY_PATH = f'add "{MODULE}":"{plugin.__name__}" to --kv-transfer-config'


def check_vllm(settings: Settings) -> Iterator[Finding]:
    if not importlib.util.find_spec("vllm"):
        fix = "To use kvconn with vLLM, install it in vLLM's environment."
        yield Finding("vllm", NOTE, "not installed", fix)
        return
    try:
        compat.load_connector()
    except compat.UnsupportedVllm as error:
        yield failure("vllm", error, compat.FIX)
        return
    if text := compat.untested():
        yield Finding("vllm", WARN, text, compat.FIX)
    else:
        yield Finding("vllm", OK, f"vLLM {compat.installed()} has every hook that kvconn uses")
    yield _plugin(settings)


def _plugin(settings: Settings) -> Finding:
    if settings.by_path:
        return Finding("plugin", OK, f"not needed with {MODULE}")
    if not entry_points(group=plugin.PLUGINS, name=plugin.NAME):
        fix = f"Install kvconn with pip, or {BY_PATH}."
        return Finding("plugin", FAIL, "kvconn can be imported, but is not installed", fix)
    if plugin.NAME not in os.environ.get("VLLM_PLUGINS", plugin.NAME).split(","):
        fix = f"Add {plugin.NAME} to that list, with commas and no spaces, or {BY_PATH}."
        return Finding("plugin", FAIL, "VLLM_PLUGINS leaves kvconn out", fix)
    if not plugin.register():
        return Finding("plugin", FAIL, "this vLLM does not take it", f"Instead, {BY_PATH}.")
    return Finding("plugin", OK, f'vLLM finds "kv_connector":"{plugin.NAME}"')
