"""All that the fault tests know of serialjobs' insides."""

import os
from pathlib import Path

import serialjobs
from serialjobs._local import roster
from serialjobs._local.system import system

PACKAGE = os.path.dirname(serialjobs.__file__) + os.sep
BACKEND = os.path.dirname(roster.__file__) + os.sep
CELL_BYTES = roster.CELL_BYTES


def never_look_unwoken():
    """A lost wake-up is now a hang, not a delay that a test would sit out."""
    system.RECHECK = 3600.0


def look_often():
    system.RECHECK = 0.02


def use_plain_posix():
    """Do without what only Linux has, as on macOS."""
    system.LINUX = False
    look_often()


def roster_file(directory):
    return Path(directory, "serialjobs.roster")


def is_under_the_table_lock(frame):
    """Whether this is the frame that adds an entry to the roster."""
    return frame.f_code is roster.Roster.add.__code__
