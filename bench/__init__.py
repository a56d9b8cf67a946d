"""gradwire's speed, as ratios to PyTorch in the same run."""
