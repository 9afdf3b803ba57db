"""One file per command. Each imports NumPy, pydantic and the store only once it runs, so that
`ucm --help` is quick."""
