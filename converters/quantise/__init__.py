"""From a folded Graph to an integer Network."""
