"""Which back end this process uses."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any

from ._errors import SetupError
from ._local.backend import LocalBackend
from ._locks import ThreadLock
from ._model import Backend, is_inherited

DIR, URL = "SERIALJOBS_DIR", "SERIALJOBS_URL"

# Every call checks that the settings still hold. Two lookups in os.environ would add a fifth to the
# call, so this reads the dictionary behind it.
_environ: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_DIR, _URL = os.environ.encodekey(DIR), os.environ.encodekey(URL)
_user = getattr(os, "geteuid", int)

_lock = ThreadLock()
_chosen: tuple[tuple[object, ...], Backend | None] = ((), None)


def configure(directory: str | os.PathLike[str] | None = None, url: str | None = None) -> None:
    """Choose where the queues live: in a directory, on a PostgreSQL server, or by default.

    The same as setting SERIALJOBS_DIR or SERIALJOBS_URL, so child processes inherit it.
    Raises SetupError while this process has jobs.
    """
    if directory is not None and url is not None:
        raise ValueError("give a directory or a url, not both")
    if url is not None and not isinstance(url, str):
        raise TypeError(f"the url must be text, not {type(url).__name__}")
    path = None if directory is None else os.fsdecode(directory)
    if any(text is not None and not text.strip() for text in (path, url)):
        raise ValueError("the directory or url must not be empty; call configure() for the default")
    settings = {DIR: path and os.path.abspath(os.path.expanduser(path)), URL: url}
    with _lock:
        _release()
        _export(settings)
        from multiprocessing import current_process

        # A fork server keeps the environment that it started with, but its children get a copy of this.
        current_process()._config[__name__] = (os.getpid(), settings)  # type: ignore[attr-defined]


def current_backend() -> Backend:
    # The pid is checked because a fork made in C runs no hooks; the user, because each has a queue.
    state = (os.getpid(), _user(), _environ.get(_DIR), _environ.get(_URL))
    known, backend = _chosen
    return backend if backend and known == state else _choose()


def _choose() -> Backend:
    global _chosen
    if _chosen[1] and is_inherited(_chosen[1]):
        _forget_parent()
    with _lock:
        _adopt_parents_settings()
        state = (os.getpid(), _user(), _environ.get(_DIR), _environ.get(_URL))
        while True:
            known, backend = seen = _chosen
            # A process that changes its user in the middle of a job stays in the queue where that job is.
            if backend and (known == state or (backend.tickets and known[2:] == state[2:])):
                return backend
            _refuse_if_busy(backend)
            created = _create(os.environ.get(DIR, "").strip(), os.environ.get(URL, "").strip())
            if _chosen is seen:  # else a signal handler has chosen meanwhile
                _chosen = (state, created)
                if backend:
                    backend.close()


def _create(directory: str, url: str) -> Backend:
    if not url:
        return LocalBackend(directory or None)
    try:
        from ._postgres.backend import PostgresBackend
    except ImportError as error:
        raise SetupError(f"{URL} is set, which needs the extra serialjobs[postgres]: {error}") from error
    return PostgresBackend(url)


def _refuse_if_busy(backend: Backend | None) -> None:
    if backend and not is_inherited(backend) and (tickets := list(backend.tickets)):
        raise SetupError(
            f"cannot change {DIR} or {URL} while this process has jobs, as on {tickets[0].key.text!r}"
        )


def _release() -> None:
    global _chosen
    backend = _chosen[1]
    _refuse_if_busy(backend)
    _chosen = ((), None)
    if backend:
        backend.close()


def _export(settings: dict[str, str | None]) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _adopt_parents_settings() -> None:
    multiprocessing: Any = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.get_start_method(allow_none=True) == "forkserver":
        config = multiprocessing.current_process()._config
        pid, settings = config.get(__name__, (os.getpid(), None))
        if pid != os.getpid():
            config[__name__] = (os.getpid(), settings)
            _export(settings)


def _forget_parent() -> None:
    global _lock
    _lock = ThreadLock()
    _release()


@atexit.register
def _tidy_up() -> None:
    backend = _chosen[1]
    # A daemon thread may be about to join. The next process to arrive clears away what is left.
    alone = all(
        t is threading.current_thread() or t.name.startswith("serialjobs-") for t in threading.enumerate()
    )
    if backend and alone and not backend.tickets:
        backend.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_parent)
