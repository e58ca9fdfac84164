"""Lets a writer remove its unfinished files when a scheduler ends it."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sigterm_raises() -> Iterator[None]:
    """In the block, SIGTERM is a `SystemExit`, unless the program has a handler. Only the main thread can set one."""
    is_free = threading.current_thread() is threading.main_thread() and not signal.getsignal(signal.SIGTERM)
    if is_free:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if is_free:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
