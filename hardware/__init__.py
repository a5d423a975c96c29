"""Targets, and rewriting a network into the parts that a target has."""
