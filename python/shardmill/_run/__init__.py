"""`shardmill.Run`, and what it shares with `shardmill train`. The supervisor is in `trainer/`.

Nothing is imported here, so that the trainer can catch signals before it has loaded numpy.
"""
