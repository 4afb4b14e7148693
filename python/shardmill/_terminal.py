"""Keeping users' text, in errors and warnings, from steering the terminal that shows them."""

import logging

from . import _native


def for_stderr(text: str) -> str:
    """`text` with its control characters escaped if stderr is a terminal, and otherwise exact."""
    # A file's name that is not UTF-8 has lone surrogates, which Rust does not take.
    valid = text.encode(errors="backslashreplace").decode()
    shown = _native.for_stderr(valid)
    return text if shown == valid else shown


def _escape(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    # Without a handler, Python prints the bare text, and nothing would tell whose it is.
    prefix = "" if logging.getLogger(record.name).hasHandlers() else "shardmill: "
    if (shown := prefix + for_stderr(message)) != message:
        record.msg, record.args = shown, ()
    return True


logging.getLogger("shardmill").addFilter(_escape)
