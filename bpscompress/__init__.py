from .compression.compressor import Compressor
