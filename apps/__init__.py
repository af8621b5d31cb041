"""The programs: the command line, the server and the benchmark."""
