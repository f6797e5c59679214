"""Backbones and their preprocessing."""
