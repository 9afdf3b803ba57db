"""The `ucm` command. docs/reference/cli.md describes it."""
