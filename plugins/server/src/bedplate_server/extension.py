"""The public names for adding routes and middleware to `bedplate serve`."""

from bedplate_server.api.bodies import Body
from bedplate_server.api.errors import ApiError
from bedplate_server.web.extensions import Server

__all__ = ["ApiError", "Body", "Server"]
