"""Simulators of the integer network."""
