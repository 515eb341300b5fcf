"""An application for gunicorn. Its master runs a job before it forks the workers."""

import os
import time

from support import history

from serialjobs import active_jobs, current_job, serialized


@serialized("k")
def work(place, hang=False):
    with history.recorded(os.environ["HISTORY"], "k", place):
        if hang:
            current_job().report("hanging")
        time.sleep(3600 if hang else 0.001)


def app(request, start_response):
    start_response("200 OK", [])
    if request["PATH_INFO"] == "/count":
        return [b"%d" % len(active_jobs("k"))]
    work(request["QUERY_STRING"].removeprefix("place="), hang=request["PATH_INFO"] == "/hang")
    return [b"%d" % os.getpid()]


work(0)
