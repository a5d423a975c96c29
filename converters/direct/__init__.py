"""Converting models that were trained as spiking networks, with the layers of `neurodnn.nn`."""
