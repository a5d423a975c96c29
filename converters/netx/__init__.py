"""lava-dl's NetX HDF5 files, written and read."""
