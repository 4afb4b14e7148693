"""`shardmill train` as a module, for `torchrun -m shardmill.train`."""

import sys

from .__main__ import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
