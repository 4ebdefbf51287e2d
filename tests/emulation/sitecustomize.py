"""Hands every Python that run.py starts, however indirectly, the emulated extension."""

import importlib.util
import os
import sys


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "bpscompress.compression._cuda":
            return importlib.util.spec_from_file_location(name, os.environ["EMULATED_CUDA"])
        return None


sys.meta_path.insert(0, Finder)
