"""The suites of `specstep bench`."""
