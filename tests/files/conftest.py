from tests.files.support import run

__all__ = ["run"]
