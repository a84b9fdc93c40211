"""A job with generation servers on a simulated clock. The life cycle and the load meter are the real ones."""
