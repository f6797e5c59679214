"""Devices, precision, CUDA graphs, several processes and progress."""
