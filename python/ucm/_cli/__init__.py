"""The `ucm` command. docs/cli.md describes it."""
