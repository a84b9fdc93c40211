"""What only CUDA has. Each part has a plain twin, and gives way to it: see `modeling/leaves.py`."""
