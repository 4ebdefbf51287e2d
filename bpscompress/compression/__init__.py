"""Specs, codecs, momentum and error feedback. Private; knows nothing of ranks or sockets."""
