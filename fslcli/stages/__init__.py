"""One module a stage: read files, run the maths, write a file."""
