"""An op with kernels of its own, in a model of its own, trained by the real loop.

    python -m experiments.custom_op

The kernels are plain numba. `backend.launch` puts them on the engine's stream, so on a GPU they are
captured into the step's graph like any of xtrain's; on the CPU, numba's simulator runs them.
"""

import math

from numba import cuda, float32

from xtrain import Op, Tensor, backend, nn
from xtrain.config import ModelConfig
from xtrain.train import train

THREADS = 128


@cuda.jit
def squared_relu(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = x[i] * x[i] if x[i] > 0 else float32(0)


@cuda.jit
def squared_relu_backward(dy, x, dx):
    i = cuda.grid(1)
    if i < x.size:
        dx[i] = dy[i] * float32(2) * x[i] if x[i] > 0 else float32(0)


class SquaredRelu(Op):
    def forward(self, x):
        self.x, y = x.reshape(-1), backend.empty(x.shape, x.dtype)
        backend.launch(squared_relu, math.ceil(x.size / THREADS), THREADS, self.x, y.reshape(-1))
        return y

    def backward(self, dy):
        dx, blocks = backend.empty(dy.shape, dy.dtype), math.ceil(dy.size / THREADS)
        backend.launch(
            squared_relu_backward, blocks, THREADS, dy.reshape(-1), self.x, dx.reshape(-1)
        )
        return dx


class Bigram(nn.Module):
    """Predicts the next token from this one alone."""

    def __init__(self, config: ModelConfig) -> None:
        self.embedding = nn.Embedding(config.vocab_size, config.width, std=1.0)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(config.width, config.vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.dropout(SquaredRelu.apply(self.embedding(ids))))


if __name__ == "__main__":
    small = "model.width=8", "model.context=8", "train.batch=8", "train.eval_tokens=256"
    quick = "train.steps=40", "optim.warmup=0", "optim.lr=0.05", "train.sample_tokens=0"
    train(
        "shakespeare-cpu", "data.path=builtin:python", "data.sha256=", *small, *quick, model=Bigram
    )
