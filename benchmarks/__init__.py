"""Side-by-side timings. Their baselines are the plain loops in tests/oracles.py."""
