"""The public Python API, with one function per `selfsup` subcommand, and `load`."""
