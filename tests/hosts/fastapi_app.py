"""An application for uvicorn. FastAPI reads the decorated functions' signatures."""

import asyncio
import os
import time

from fastapi import FastAPI
from support import history

from serialjobs import active_jobs, serialized

app = FastAPI()


@app.get("/sync")
@serialized("k")
def on_a_thread(place: int) -> int:
    with history.recorded(os.environ["HISTORY"], "k", place):
        time.sleep(0.001)
    return place


@app.get("/async")
@serialized("k")
async def on_the_loop(place: int) -> int:
    with history.recorded(os.environ["HISTORY"], "k", place):
        await asyncio.sleep(0.001)
    return place


@app.get("/count")
async def count() -> int:
    return len(active_jobs("k"))
