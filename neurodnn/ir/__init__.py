"""The float graph and the integer network: plain data over NumPy arrays."""
