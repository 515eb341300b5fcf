"""Keeps the tasks that found the table lock busy in the order in which they called.

A task cannot wait for that lock, so it tries again later. Meanwhile others must not slip in before it.
"""

from __future__ import annotations

import sys
from collections import OrderedDict

from .._model import Ticket


class Door:
    def __init__(self) -> None:
        self.lines: dict[object, OrderedDict[Ticket, None]] = {}  # by key and loop

    def keep(self, ticket: Ticket) -> None:
        self.lines.setdefault(_name(ticket), OrderedDict())[ticket] = None

    def is_next(self, ticket: Ticket) -> bool:
        """If not, the ticket is kept, and woken when it is."""
        if not (line := self.lines.get(_name(ticket))):
            return True
        line[ticket] = None
        return next(iter(line)) is ticket

    def clear(self, ticket: Ticket) -> None:
        for name, line in self.lines.copy().items():
            if ticket in line:
                del line[ticket]
                if not line:
                    del self.lines[name]
                elif wake := next(iter(line)).wake:
                    wake()


def _name(ticket: Ticket) -> object:
    return ticket.key.digest, sys.modules["asyncio"]._get_running_loop()
