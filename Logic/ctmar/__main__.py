"""`python -m ctmar`, the same as the `ctmar` command."""

import sys

from ctmar.cli import main

if __name__ == "__main__":
    sys.exit(main())
