"""Running Python in a new process, as a user would."""

import subprocess
import sys


def run_python(*args, **kwargs):
    """Run the interpreter with these arguments, check that it succeeds, and return its output."""
    command = [sys.executable, *map(str, args)]
    finished = subprocess.run(command, capture_output=True, text=True, **kwargs)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
