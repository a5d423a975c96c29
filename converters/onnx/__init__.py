"""ONNX files as torch modules, so that capture stays the only front end."""
