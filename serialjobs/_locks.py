"""Re-entrant locks that an interrupt cannot leave held by `with`."""

import _thread
import sys
import threading
from typing import TYPE_CHECKING

if (3, 14) <= sys.version_info < (3, 15) and not TYPE_CHECKING:

    class ThreadLock(_thread.RLock):
        # This one release runs signal handlers between an `__enter__` written in C and its block.
        def __enter__(self) -> bool:
            depth = self._recursion_count()
            try:
                return self.acquire()
            except BaseException:
                if self._recursion_count() > depth:
                    self.release()
                raise

else:
    ThreadLock = _thread.RLock


def yielding_lock() -> _thread.RLock:
    """For code that may sleep while it holds the lock: gevent's, where gevent has patched `threading`."""
    lock = threading.RLock()
    return ThreadLock() if type(lock) is _thread.RLock else lock
