"""Stands in for OpenVINO's runtime."""

from numpy import asarray as Tensor  # noqa: F401
