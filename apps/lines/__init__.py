"""Runs the lines of an input file, for `specstep generate` and `specstep bench` alike."""
