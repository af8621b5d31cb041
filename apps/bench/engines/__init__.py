"""The engines that are timed, each in a process of its own."""
