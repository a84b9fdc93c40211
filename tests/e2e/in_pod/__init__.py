"""Code that the tests run inside pods."""
