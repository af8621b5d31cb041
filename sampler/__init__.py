"""Filters, the verification rules and their random numbers."""
