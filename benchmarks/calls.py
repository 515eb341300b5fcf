"""What a call costs with nobody else around, under each lock."""

import itertools
import threading

from .locks import guard, guard_by_key
from .timing import costs, nothing, repeated


def same_key(names, effort):
    return costs({name: repeated(guard(name, nothing, name)) for name in names}, effort)


def new_keys(names, effort):
    numbers = itertools.count()

    def batch_for(name):
        call = guard_by_key(name, nothing)
        return repeated(lambda: call(f"key-{next(numbers)}"))

    return costs({name: batch_for(name) for name in names}, effort)


def beside_busy_thread(names, effort):
    """A call that gives up the GIL must then wait for the other thread to give it back."""

    def compute():
        while True:
            pass

    batches = {name: repeated(guard(name, nothing, name)) for name in names}
    for batch in batches.values():
        batch(1)  # any imports, while they are still quick
    threading.Thread(target=compute, daemon=True).start()
    return costs(batches, effort)
