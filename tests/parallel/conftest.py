from families.conftest import checkpoint

__all__ = ["checkpoint"]
