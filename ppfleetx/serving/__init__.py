"""Generating from a saved model, in this process or over HTTP. Only the server needs the extra `serve`."""

from ppfleetx.serving.loading import load_generator

__all__ = ["load_generator"]
