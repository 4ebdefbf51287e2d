"""Rounds between workers and servers. Private; knows nothing of frameworks or sockets."""
