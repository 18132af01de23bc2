"""Bugs that a soak plants in its running engines at the end, to show that it would catch them."""

import os
from contextlib import contextmanager
from pathlib import Path

FOLDER_VARIABLE = "SOAK_BUGS_FOLDER"  # A bug is planted while this folder has a file of its name.
WRONG_TOKEN = "wrong first token"
EARLY_PROGRESS = "progress reported before its step"


@contextmanager
def planted(folder, bug):
    (folder / bug).touch()
    try:
        yield
    finally:
        (folder / bug).unlink()


def install():
    """Wrap the functions that can have a bug. This runs in an engine."""
    from kvconn.connector import Connector
    from kvconn.engines.vllm import compat

    folder = Path(os.environ[FOLDER_VARIABLE])
    sample_in = compat.sample_in
    bind = Connector.bind

    def sample_in_with_bug(*args):
        sample = sample_in(*args)
        if sample and (folder / WRONG_TOKEN).exists():
            return sample._replace(token=sample.token ^ 1)
        return sample

    def bind_with_bug(connector, step):
        bind(connector, step)
        if step.streams and (folder / EARLY_PROGRESS).exists():
            connector.step_written()

    compat.sample_in = sample_in_with_bug
    Connector.bind = bind_with_bug
