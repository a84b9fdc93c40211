"""What makes float32 faster or smaller on a CPU, and is of no use on a GPU."""
