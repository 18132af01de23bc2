import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.soak.settings import parse


def main():
    began = time.monotonic()
    settings = parse()
    from tests.soak.report import table
    from tests.soak.run import MAX_FAILURES, Soak

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # or the engines would outlive us
    folder = Path(tempfile.mkdtemp(prefix="kvconn-soak-"))
    os.environ["XDG_CONFIG_HOME"] = str(folder)  # for a secret of its own
    soak = Soak(settings, folder)
    try:
        soak.run(began + settings.seconds)
    finally:
        if settings.logs:
            settings.logs.mkdir(parents=True, exist_ok=True)
            for log in folder.glob("*.log"):
                shutil.copy(log, settings.logs)
    for failure in soak.failures[:MAX_FAILURES]:
        print("FAILED", failure)
    print(table(soak))
    if soak.failures:
        sys.exit(f"{len(soak.failures)} failed; the logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
