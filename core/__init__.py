"""Requests, their options, errors, and the values that carry a step."""
