"""`python -m kvconn`, which is the same as the `kvconn` command."""

import sys

from kvconn.cli import main

if __name__ == "__main__":
    sys.exit(main())
