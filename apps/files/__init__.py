"""The files that the programs read and write."""
