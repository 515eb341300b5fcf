"""The errors. Each holds only its message, so all of them pickle."""


class SerialJobsError(Exception):
    """The base of every error that serialjobs defines."""


class WaitTimeout(SerialJobsError, TimeoutError):
    """The timeout passed first. The body has not run, and the place is given up."""


class QueueFull(SerialJobsError):
    """The call would have had to wait, and `max_waiting` jobs already do. The body has not run."""


class JobCancelled(SerialJobsError):
    """The job was cancelled while it waited. The body has not run."""


class DeadlockError(SerialJobsError):
    """The wait could never end, because what it waits for waits for the caller."""


class SetupError(SerialJobsError):
    """The directory or the server cannot be used. Nothing runs unguarded instead."""


class TurnLost(SerialJobsError):
    """The job's connection to the server ended during its turn, so another job may have overlapped it."""
