"""Makes `python -m specstep` the command line."""

from specstep.cli import main

main()
