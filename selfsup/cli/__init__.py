"""The command line, and the launcher that restarts failed ranks."""
