"""A page on which to try a model. It needs the `app` extra."""

from uniperceiver.app.server import listen, serve

__all__ = ["listen", "serve"]
