"""Benchmarks beside the peers. `python -m benches` runs them."""
