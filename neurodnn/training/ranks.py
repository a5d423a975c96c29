"""The devices and processes that share a run, through Lightning Fabric."""

from functools import cache

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.strategies.ddp import DDPStrategy
from torch import nn

from neurodnn.errors import NeuroDNNError
from neurodnn.training.settings import Training


def launch(settings: Training) -> Fabric:
    """Start the other ranks, once. Each reruns the whole command, so nothing may be written before this."""
    gpus = torch.cuda.device_count()
    device = settings.device if settings.device != "auto" else "cuda" if gpus else "cpu"
    if device == "cuda" and gpus < settings.devices:
        raise NeuroDNNError(
            f'Training asks for {settings.devices} GPUs and there are {gpus}. Ask for fewer, or set device = "cpu".'
        )
    return _fabric(device, settings.devices, settings.hosts)


@cache
def _fabric(device: str, devices: int, hosts: int) -> Fabric:
    if devices * hosts == 1:
        # A lone process stays alone inside a cluster's job, as the workers of a search do.
        return Fabric(accelerator=device, devices=1, plugins=LightningEnvironment())
    fabric = Fabric(
        accelerator=device, strategy=DDPStrategy(find_unused_parameters=True), devices=devices, num_nodes=hosts
    )
    fabric.launch()
    return fabric


def summed(fabric: Fabric, values: torch.Tensor) -> torch.Tensor:
    """The sum of every rank's `values`."""
    total: torch.Tensor = fabric.strategy.all_reduce(values, reduce_op="sum")
    return total


def share_buffers(fabric: Fabric, model: nn.Module) -> None:
    """Give every rank the first one's buffers, since each gathers batch-norm statistics of its own."""
    if fabric.world_size > 1:
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, 0)
