"""`vllm serve` forked from a process that has imported vLLM, which is most of a start on a CPU."""

import functools
import gc
import importlib
import multiprocessing
import os
import sys
from multiprocessing import forkserver
from unittest import mock

PRELOADED = [
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.v1.worker.gpu_worker",
]


@functools.cache
def _parent(with_triton):
    """Return the process to fork from. vLLM looks for Triton once, when it is imported."""
    parent = forkserver.ForkServer()
    triton = ["tests.helpers.vllm.import_triton"] if with_triton else []
    parent.set_forkserver_preload([*triton, *PRELOADED])
    return parent


class Fork:
    """A forked server, with the methods of Popen that a Server uses.

    The modules are imported once, under the variables in `shared`.
    """

    def __init__(self, arguments, log, env, shared, with_triton=False):
        parent = _parent(with_triton)
        # vLLM uses Triton with no GPU driver only if it is told that there is no GPU.
        if with_triton:
            shared = shared | {"CUDA_VISIBLE_DEVICES": ""}
        with mock.patch.dict(os.environ, shared):
            parent.ensure_running()
        log.touch()
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_serve, args=(arguments, log, env))
        with mock.patch.object(forkserver, "connect_to_new_process", parent.connect_to_new_process):
            self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.terminate = self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


def _serve(arguments, log, env):
    gc.freeze()  # Or each of vLLM's collections would walk all that was imported, and copy it.
    os.setsid()
    os.chdir(log.parent)
    os.environ.update(env)
    with log.open("w") as output:
        for fd in 1, 2:
            os.dup2(output.fileno(), fd)
    from vllm.entrypoints.cli.main import main

    inspect_models_here()
    sys.argv = ["vllm", *arguments]
    main()


def inspect_models_here():
    """Make vLLM look at a model's class in this process, and with no need of torchvision."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # which would import all anew
    # vLLM's LLaVA imports a helper from this module, which needs torchvision. Its twin does not.
    pixtral = "transformers.models.pixtral.image_processing_"
    sys.modules[pixtral + "pixtral"] = importlib.import_module(pixtral + "pil_pixtral")
