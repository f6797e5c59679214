"""Data set readers, image decoding, augmentation and episodes."""
