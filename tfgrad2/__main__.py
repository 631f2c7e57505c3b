"""`python -m tfgrad2`."""

import sys

from tfgrad2.cli import main

if __name__ == "__main__":
    sys.exit(main())
