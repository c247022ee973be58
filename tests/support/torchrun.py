"""torchrun as a script, which can be forked."""

import sys

from torch.distributed.run import main

del sys.path[0]  # this folder's modules would hide others
main()
