"""SGLang's prefillers and decoders as whole servers on the CPU, handing off through kvconn."""

import json
import os
import random
import re
import sys
import tomllib
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import transformers

from kvconn.cli import vllm_process
from tests.helpers import ROOT
from tests.helpers.models import make_model

PLUGINS = "sglang.srt.plugins"
NEW_TOKENS = 8
CPU_FLAGS = [
    "--device=cpu",
    "--dtype=float32",
    "--attention-backend=torch_native",
    "--max-total-tokens=4096",
    "--skip-server-warmup",
    "--model-type=llm",
]
_LOADED = r"room {} loaded (\d+) tokens over (\S+): (\d+) bytes, (\d+) of them"


def cpu_environment(log):
    """Return what a server needs in its environment to run on the CPU, and on loopback."""
    return {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        # By default, the ranks would meet on a port that is open on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{log}.rendezvous",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # SGLang runs ninja.
    }


def plugin_environment(folder):
    """Return an environment with this checkout's entry point, even if kvconn is not installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    metadata = folder / "site" / f"kvconn-{project['version']}.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: kvconn\nVersion: {project['version']}\n")
    target = project["entry-points"][PLUGINS]["kvconn"]
    (metadata / "entry_points.txt").write_text(f"[{PLUGINS}]\nkvconn = {target}\n")
    path = [str(metadata.parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def make_mla_model(folder):
    """Save a model with MLA and return it. On a CPU, SGLang needs YaRN for it, as DeepSeek has."""
    config = make_model("deepseek_v3", folder).config
    config.rope_parameters = {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": config.max_position_embeddings // 4,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    config.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


class Loaded(NamedTuple):
    """What one rank of a decoder has logged of one hand-off."""

    tokens: int
    transport: str
    nbytes: int
    streamed_bytes: int


class Server(vllm_process.Server):
    """A server in the `mode` "prefill" or "decode", with kvconn's `options`."""

    def __init__(self, mode, model, log, flags=(), options=None, env=None):
        self.bootstrap_port = vllm_process.free_port()
        admin_key = os.urandom(16).hex()  # Only an administrator may slow a server down.
        flags = [
            *CPU_FLAGS,
            f"--admin-api-key={admin_key}",
            f"--disaggregation-mode={mode}",
            "--disaggregation-transfer-backend=kvconn",
            f"--disaggregation-bootstrap-port={self.bootstrap_port}",
            *flags,
        ]
        if mode == "decode":  # The default asks for over 10 GiB of free memory.
            flags.append("--disaggregation-decode-retraction-backup=cpu_tensor")
        environment = cpu_environment(log) | plugin_environment(log.parent)
        environment["KVCONN_OPTIONS"] = json.dumps(options or {})
        super().__init__(model, log, flags, environment | (env or {}))
        self.headers["Authorization"] = f"Bearer {admin_key}"

    def _launch(self, arguments, env):
        command = [sys.executable, "-m", "tests.helpers.sglang.cpu", *arguments]
        return vllm_process.launch(command, self.log, env, cwd=ROOT)

    def loads(self, room=r"\d+"):
        """Return what a decoder's ranks have loaded for one room, or for all."""
        found = re.findall(_LOADED.format(room), self.log.read_text(errors="replace"))
        return [Loaded(int(a), transport, int(b), int(c)) for a, transport, b, c in found]


class Router(vllm_process.ServerProcess):
    """SGLang's own router, in front of one prefiller and one decoder."""

    def __init__(self, prefiller, decoder, log):
        port = vllm_process.free_port()
        arguments = [
            "--pd-disaggregation",
            *("--prefill", prefiller.url, str(prefiller.bootstrap_port)),
            *("--decode", decoder.url),
            "--host=127.0.0.1",
            f"--port={port}",
            "--prometheus-host=127.0.0.1",
            f"--prometheus-port={vllm_process.free_port()}",
        ]
        super().__init__(f"http://127.0.0.1:{port}", log, arguments, vllm_process.ENVIRONMENT)

    def _launch(self, arguments, env):
        command = [sys.executable, "-m", "sglang_router.launch_router", *arguments]
        return vllm_process.launch(command, self.log, env, cwd=ROOT)

    def is_healthy(self, timeout=vllm_process.CALL_SECONDS):
        """Return whether the router has found both of its servers."""
        return self.try_call("/readiness", timeout).status == HTTPStatus.OK


def generate(server, body):
    """Return the output's tokens, or the error as a string."""
    try:
        reply = json.loads(server.call("/generate", body))
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.read().decode()
    except OSError as error:
        return str(error)
    reason = reply["meta_info"]["finish_reason"]
    return reason["message"] if reason["type"] == "abort" else reply["output_ids"]


def request_for(prompt, prefiller=None):
    """Return a request's body. With a `prefiller`, it is as a router would send it to both legs."""
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling}
    if prefiller:
        room = random.SystemRandom().randrange(1, 1 << 63)
        body["rid"] = f"request-{room}"
        body["bootstrap_room"] = room
        body["bootstrap_host"] = "127.0.0.1"
        body["bootstrap_port"] = prefiller.bootstrap_port
    return body


def send_legs(prefiller, decoder, body):
    """Send both legs at once, and return the prefiller's outcome and the decoder's."""
    with ThreadPoolExecutor(2) as threads:
        return tuple(threads.map(lambda server: generate(server, body), (prefiller, decoder)))
