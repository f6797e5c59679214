"""Numerical routines that several methods share, batched over episodes."""
