"""Public parts for writing a model. Importing it does not import torch."""

from bedplate.modeling.fields import Fields, read_json, read_json_value

__all__ = ["Fields", "read_json", "read_json_value"]
