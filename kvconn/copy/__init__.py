"""Running the plans that kvconn/cache/ makes, on a GPU or in host memory.

Transports and stores use the interfaces in base.py, which cuda.py and host.py implement.
"""

import torch

from kvconn.copy.base import Copier
from kvconn.copy.cuda import CudaCopier
from kvconn.copy.host import HostCopier


def make_copier(device: torch.device) -> Copier:
    return CudaCopier(device) if device.type == "cuda" else HostCopier()
