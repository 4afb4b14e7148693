"""`shardmill.Run`, and what it shares with `shardmill train`. The supervisor is in `trainer/`."""

from .run import Run

__all__ = ["Run"]
