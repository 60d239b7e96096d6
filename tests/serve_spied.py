"""`centrifuge` with its CPU kernels counted: each call adds a byte to a file in the working folder.

The server spawns the model's process, which imports this script again, and so is counted too.
"""

import os
import sys

from centrifuge.cli._main import main
from centrifuge.ops import _bof4_cpu, _quoka_cpu


def counted(kernel, name):
    tally = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def call(*args, **kwargs):
        os.write(tally, b".")
        return kernel(*args, **kwargs)

    return call


_quoka_cpu.attention = counted(_quoka_cpu.attention, "quoka")
_bof4_cpu.Product.__call__ = counted(_bof4_cpu.Product.__call__, "bof4")

if __name__ == "__main__":
    sys.exit(main())
