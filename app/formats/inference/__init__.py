"""The Open Inference Protocol's bodies: JSON, and after it the bytes of the binary tensors."""
