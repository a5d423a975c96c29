"""From a torch module to a Graph, by what it computes rather than by its module types."""
