"""The released kvconn, installed beside this one so that tests can run the two together."""

import functools
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.helpers import ROOT

COMMIT = "03858c8"
FOLDER = ROOT / ".released" / COMMIT  # It outlasts a run, and can be copied to an offline host.


@functools.cache
def install():
    """Return a folder with the release's `source` and its installed `site`."""
    if FOLDER.exists():
        return FOLDER
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {COMMIT} in the git history")
    FOLDER.parent.mkdir(exist_ok=True)
    unfinished = Path(tempfile.mkdtemp(dir=FOLDER.parent))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(unfinished / "source", filter="data")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", unfinished / "site", unfinished / "source"], check=True)
    return unfinished.rename(FOLDER)


def environment(version):
    """Return the variables under which a new process imports the "released" or the "new" kvconn."""
    first = install() / "site" if version == "released" else ROOT
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(first), *inherited]))}
