"""Export to Lava, and verification in it."""
