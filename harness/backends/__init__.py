"""The media of lower tiers, for tests, benchmarks and examples. Each module has one."""
