"""Side-by-side timings, and the plain loops that are both their baselines and the oracles of the tests."""
