"""Lets TensorFlow and JAX run on the null GPU, and reads their memory pools."""

from __future__ import annotations


def install() -> None:
    """Imports neither framework: each is hooked when the job imports it."""
