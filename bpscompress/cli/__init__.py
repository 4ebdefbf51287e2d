"""The commands. Private."""
