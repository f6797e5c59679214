"""Finds a command's inputs, resolves its settings, and gets or makes each kind of file.

Nothing here imports torch. The engine is imported only when a file has to be made.
"""
