"""The ``actprm`` command. Results go to stdout, and progress to stderr.

Commands import torch only once they run, so that help and mistakes are answered at once.
"""

from torchrl_actprm.cli.app import main

__all__ = ["main"]
