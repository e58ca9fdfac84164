"""The same as `megatron-lite average`. See --help."""

import sys

from megatron_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["average", *sys.argv[1:]]))
