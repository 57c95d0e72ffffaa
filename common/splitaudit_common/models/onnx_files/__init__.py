"""Turns an ONNX file that was made elsewhere into a module, so that it can be judged with no model code."""
