"""Drafters, and the choice of draft length."""
