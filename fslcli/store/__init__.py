"""The HDF5 kinds, the workspace and other tools' formats."""
