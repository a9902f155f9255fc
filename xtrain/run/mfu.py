"""Model FLOPs utilisation: the share of the GPUs' peak that a model's own arithmetic takes."""

from typing import Any

from xtrain import backend, nn
from xtrain.backend import hardware
from xtrain.config import ModelConfig
from xtrain.models.experts import Experts
from xtrain.trainer import Trainer

# TFLOP/s from NVIDIA's data sheets, for dense matrices: their figures "with sparsity" are double.
_A100 = {"fp32": 19.5, "tf32": 156, "bf16": 312, "fp16": 312}
_H100: dict[str, float] = {"fp32": 67, "tf32": 495, "bf16": 989, "fp16": 989, "fp8": 1979}
PEAKS: dict[str, dict[str, float]] = {  # by the whole name, since a variant has another peak
    "Tesla T4": {"fp32": 8.1, "fp16": 65},
    "NVIDIA A10": {"fp32": 31.2, "tf32": 62.5, "bf16": 125, "fp16": 125},
    "NVIDIA L4": {"fp32": 30.3, "tf32": 60, "bf16": 121, "fp16": 121, "fp8": 242},
    "NVIDIA L40S": {"fp32": 91.6, "tf32": 183, "bf16": 362, "fp16": 362, "fp8": 733},
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA H100 PCIe": {"fp32": 51, "tf32": 378, "bf16": 756, "fp16": 756, "fp8": 1513},
    "NVIDIA H100 80GB HBM3": _H100,
    "NVIDIA H200": _H100,
}


def flops_per_token(model: Any, config: ModelConfig) -> float:
    """Of a stock model's matmuls: two for each multiply-add in forward, and four in backward."""
    weights = 0 if model.head else model.token_embedding.weight.numel()  # a lookup is no matmul
    for module in model.modules():
        if isinstance(module, nn.Linear):
            weights += module.weight.numel()
        elif isinstance(module, Experts):
            of_one = (module.up.numel() + module.down.numel()) // config.experts
            weights += module.router.numel() + module.active * of_one
    keys = 0.0  # that a query sees, on average over a sequence, in all blocks together
    for block in model.blocks:
        reach = min(block.attention.window or config.context, config.context)
        keys += reach - reach * (reach - 1) / (2 * config.context)  # the first queries see fewer
    return 6 * (weights + 2 * keys * config.heads * config.head_width)  # scores, and then values


def peak_tokens_per_s(trainer: Trainer) -> float | None:
    """The speed at an MFU of 1, if the peak and the FLOPs are both known. All ranks call it."""
    settings, world = trainer.settings, trainer.world
    gpu = hardware.find_gpu()[0] if settings.device == "cuda" else None
    peaks = world.gather(PEAKS.get(gpu.name, {}).get(settings.precision, 0) if gpu else 0)
    with backend.using(settings):
        if not all(peaks) or world.sharers() > 1:
            return None
    # A frozen weight saves a part of backward, and an objective may call the model many times.
    trains_all = all(parameter.requires_grad for parameter in trainer.model.parameters())
    if trainer.has_own_objective or not trains_all or not trainer.has_stock_model:
        return None
    return 1e12 * sum(peaks) / flops_per_token(trainer.model, trainer.config.model)
