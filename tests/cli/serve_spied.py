"""`centrifuge` with its CPU kernels counted: each call adds a byte to a file in the working folder.

The server spawns the model's process, which imports this script again, and so is counted too.
"""

import os
import sys
import threading

from centrifuge._bof4 import on_cpu
from centrifuge._quoka import on_cpu as quoka_on_cpu
from centrifuge.cli._main import main


def counted(kernel, name):
    tally = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def call(*args, **kwargs):
        if not threading.current_thread().name.startswith("centrifuge_"):  # where a kernel is checked before its use
            os.write(tally, b".")
        return kernel(*args, **kwargs)

    return call


quoka_on_cpu.attention = counted(quoka_on_cpu.attention, "quoka")
on_cpu.Product.__call__ = counted(on_cpu.Product.__call__, "bof4")

if __name__ == "__main__":
    sys.exit(main())
