"""The HTTP service: thin routes over the store and the probes."""

from .app import create_app, serve
from .settings import Settings

__all__ = ["Settings", "create_app", "serve"]
