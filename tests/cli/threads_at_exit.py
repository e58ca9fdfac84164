"""Trains, and prints the names of the threads that are left when the interpreter begins to shut down."""

import atexit
import sys
from pathlib import Path

from megatron_lite.cli import main

if __name__ == "__main__":
    # The first to be registered is the last to run.
    atexit.register(
        lambda: print("threads:", *(path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")))
    )
    sys.exit(main(["train", *sys.argv[1:]]))
