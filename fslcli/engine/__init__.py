"""Runs a few-shot method on a task. It works on arrays, and knows no file, flag or terminal."""
