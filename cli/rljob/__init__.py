"""The `rljob` command and the Python client."""
