"""The exceptions, each named for what the caller should do next."""


class Error(Exception):
    """The base of every error that Shardmill raises."""


class InvalidError(Error, ValueError):
    """Correct the arguments or the input."""


class NotFoundError(Error):
    """Check the name: there is no such dataset, checkpoint or file."""


class DamagedError(Error):
    """Stored bytes are proven wrong: use another copy."""


class ConflictError(Error):
    """Another job has taken over: stop this one."""


class StorageError(Error):
    """The storage failed or refused: mend it, or try again."""
