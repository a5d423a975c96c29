"""The `cuda` back end, in Triton. It alone among the simulators imports torch, which holds the device's memory."""
