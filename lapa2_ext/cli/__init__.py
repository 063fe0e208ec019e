"""The `lapa2` command. One file a subcommand; each imports torch only once it runs."""
