"""The `shardmill` command."""

import signal
import sys
from typing import NoReturn

from . import _native


def main(arguments: list[str] | None = None) -> NoReturn:
    # Every command may be killed at any point, so Ctrl-C ends it at once, as it does the binary.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(
        _native.run_command(["shardmill", *(sys.argv[1:] if arguments is None else arguments)])
    )


if __name__ == "__main__":
    main()
