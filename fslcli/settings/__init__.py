"""Every setting, as frozen models. Nothing here imports torch, so a cached command never does."""
