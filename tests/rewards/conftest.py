from tests.data.conftest import in_empty_folder

__all__ = ["in_empty_folder"]
