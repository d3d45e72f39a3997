"""The maths, in process: the same answers as the service gives, with no server."""

from advantaged.engine.batches import compute, compute_episodes

__all__ = ["compute", "compute_episodes"]
