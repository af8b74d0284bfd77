"""`python -m convpool` is the `convpool` command."""

import sys

from convpool.cli import main

if __name__ == "__main__":
    sys.exit(main())
