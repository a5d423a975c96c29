"""From a torch model to an integer network, and from there to other libraries."""
