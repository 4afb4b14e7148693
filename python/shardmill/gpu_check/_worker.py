"""A process that calls one function of the check. Its argument is the JSON of `command`."""

import faulthandler
import importlib
import json
import signal
import sys
import traceback
from pathlib import Path
from typing import Any


def command(function: str, bench: dict[str, Any], result: Path, **arguments: Any) -> list[str]:
    """Calls `function` with a `Bench` of those fields, and writes what it gives to `result`."""
    call = {"function": function, "bench": bench, "result": result, "arguments": arguments}
    return [sys.executable, "-m", __name__, json.dumps(call, default=str)]


def read_result(result: Path, status: int) -> dict[str, Any]:
    """What a worker found, with an `error` if it failed. A crash as it exits is a failure too."""
    found: dict[str, Any] = json.loads(result.read_text()) if result.exists() else {}
    if "error" not in found and (status or not result.exists()):
        ending = f"signal {-status}" if status < 0 else f"exit status {status}"
        found["error"] = f"its process ended with {ending}"
    return found


def main(call: dict[str, Any]) -> int:
    faulthandler.enable()
    # A part that has run out of time shows where it hangs.
    faulthandler.register(signal.SIGTERM, chain=True)
    try:
        module, name = call["function"].split(".")
        function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        bench = importlib.import_module(f"{__package__}._bench").Bench(**call["bench"])
        found = function(bench, **call["arguments"])
    except Exception as error:
        traceback.print_exc()
        found = {"error": f"{type(error).__name__}: {error}"}
    written = Path(call["result"]).with_suffix(".partial")
    written.write_text(json.dumps(found))
    written.replace(call["result"])
    return int("error" in found)


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
