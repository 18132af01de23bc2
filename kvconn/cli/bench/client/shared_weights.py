"""A vLLM worker extension under which a model's weight matrices of one shape share their memory.

vLLM fills all random weights from one seed, so such matrices are equal anyway. Sharing them leaves
one layer of a model in memory, and lets eight engines fit on one GPU. A layer is several times
larger than the GPU's L2 cache, so every step still reads every layer from memory.

Engines import a copy of this file, since they may run another kvconn. It must not import kvconn.
"""

import torch

_matrices: dict[tuple[torch.Size, torch.dtype, torch.device], torch.Tensor] = {}


class Extension:
    def init_worker_extension(self) -> None:
        """vLLM calls this in each worker, before it builds the model."""
        torch.nn.modules.module.register_module_parameter_registration_hook(_share)


def _share(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    # vLLM names the matrices of its linear layers and embeddings so. Others hold derived values.
    if name == "weight" and parameter.dim() == 2:
        kind = (parameter.shape, parameter.dtype, parameter.device)
        parameter.data = _matrices.setdefault(kind, parameter.data)
