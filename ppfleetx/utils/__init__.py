"""PaddleFleetX's import paths, for scripts that were written against it."""
