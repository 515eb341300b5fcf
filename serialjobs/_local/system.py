"""The seam: the same few names, from whichever module suits this operating system."""

import sys

if sys.platform == "win32":
    from . import windows as system
else:
    from . import posix as system

__all__ = ["system"]
