"""Lets any thread end another's wait for descriptors."""

import os
import weakref


class Bell:
    def __init__(self) -> None:
        self.fd, self._cord = os.pipe()
        self._ringing = False
        for end in (self.fd, self._cord):  # open for as long as anyone can ring
            weakref.finalize(self, os.close, end).atexit = False

    def ring(self) -> None:
        """Takes no lock, since a signal's handler may run here and wait for the woken thread."""
        if not self._ringing:
            self._ringing = True
            os.write(self._cord, b"\0")

    def reset(self, has_rung: bool) -> None:
        """After every wait, since an exception may have cut a `ring` short."""
        if has_rung:
            os.read(self.fd, 4096)
        self._ringing = False
