"""Tiers that are served from Python (src/tier/bridge.h): Mooncake, and users' own V1 stores."""
