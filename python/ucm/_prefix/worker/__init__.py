"""Carries out the loads and saves on one rank."""
