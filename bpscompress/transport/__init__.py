"""Moves bytes between workers and servers. Private; knows nothing of codecs."""
