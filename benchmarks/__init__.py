"""Measurements of serialjobs beside its peers: `python -m benchmarks --help`."""
