"""The `serialjobs` command."""
