"""The storage behind lower tiers, for tests, benchmarks and examples. Each module has one."""
