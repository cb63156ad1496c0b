"""`python -m ckptds`."""

import sys

from ckptds._cli import main

if __name__ == "__main__":
    sys.exit(main())
