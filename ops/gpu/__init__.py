"""Triton kernels. Importing this package, or `first_use`, does not import Triton."""
