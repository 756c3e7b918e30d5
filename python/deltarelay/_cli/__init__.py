"""The `deltarelay` command and its subcommands."""
