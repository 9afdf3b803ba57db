"""Every setting, read and checked."""
