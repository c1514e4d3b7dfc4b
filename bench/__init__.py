"""Benchmarks of the kernels beside their baselines. Run `python -m bench --help`."""
