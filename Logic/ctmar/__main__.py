"""`python -m ctmar`, the same as the `ctmar` command."""

import sys

from ctmar.commands.cli import main

if __name__ == "__main__":
    sys.exit(main())
