"""Files on disk: our HDF5 kinds, the workspace and its cache, and other tools' formats."""
