"""The HTTP server, on a background thread: the live page, queries, metrics and health checks."""

from streamrank.web.api import QueryApi
from streamrank.web.app import create_app
from streamrank.web.server import WebServer

__all__ = ["QueryApi", "WebServer", "create_app"]
