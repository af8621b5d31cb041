"""Makes `python -m specstep` the command line."""

from specstep.apps.cli import main

main()
