"""The subcommands of `draftwire`."""
