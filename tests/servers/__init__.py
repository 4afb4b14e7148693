"""One suite on real storage servers. docs/faults.md has the results, and says how to run it."""
