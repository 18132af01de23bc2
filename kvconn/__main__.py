import sys

from kvconn.cli import main

if __name__ == "__main__":
    sys.exit(main())
