"""Reading and rewriting traced programs: faster operations on a CPU, bfloat16, and ONNX."""
