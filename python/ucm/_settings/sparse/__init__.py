"""The settings of the sparse methods, apart from them so that reading a config loads no torch."""
