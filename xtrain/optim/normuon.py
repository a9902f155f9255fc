"""Muon with the refinements of the GPT-2 speedruns. docs/speed.md has what each one is worth."""

import math

from xtrain import ops
from xtrain.backend.types import float32
from xtrain.optim.buckets import State
from xtrain.optim.muon import Coefficients, Muon, nesterov_momentum, orthogonalize
from xtrain.optim.optimizer import Hyper
from xtrain.tensor import Tensor

# Amsel et al., 2025, choose the best polynomial for each step. The same five steps then carry any
# singular value between 0.001 and 1 to between 0.85 and 1.15.
POLAR_EXPRESS: Coefficients = [
    (7.9967, -21.1865, 14.3819),
    (4.0429, -2.8089, 0.5000),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]
BETA = 0.95  # of the running mean of each neuron's square


class NorMuon(Muon):
    """After Muon's orthogonalisation, even out how far the neurons move (Li et al., 2025)."""

    coefficients = POLAR_EXPRESS

    def init_state(self, weight: Tensor) -> dict[str, Tensor]:
        count, rows, columns = weight.shape
        return super().init_state(weight) | {"variance": ops.zeros(count, 1, max(rows, columns))}

    def rule(self, weight: Tensor, grad: Tensor, state: State, hyper: Hyper) -> Tensor:
        update = self.split(nesterov_momentum(grad, state, hyper))
        update = Tensor(orthogonalize(update.array, self.coefficients)).to(float32)
        _, rows, columns = update.shape
        stretch = math.sqrt(max(1, rows / columns))
        update = stretch * self.normalize(update, state).reshape(weight.shape)
        return weight - hyper.lr * (update + hyper.weight_decay * weight)

    def split(self, x: Tensor) -> Tensor:
        """Three squares in one matrix are the projections of the queries, keys and values. Their
        gradients differ in size, so each is orthogonalised by itself."""
        _, rows, columns = x.shape
        return x.reshape(-1, columns, columns) if rows == 3 * columns else x

    def normalize(self, update: Tensor, state: State) -> Tensor:
        """An orthogonal matrix has equal norms only along its shorter side. Divide the neurons of
        the longer side by their running root mean square, and then restore the matrix's norm."""
        _, rows, columns = update.shape
        square = (update * update).mean(2 if rows >= columns else 1, keepdim=True)
        old = state["variance"]
        variance = state["variance"] = BETA * old + (1 - BETA) * square.reshape(old.shape)
        scale = variance.reshape(square.shape).clamp(min=1e-10).rsqrt()
        before = square.sum((1, 2), keepdim=True)
        after = (square * scale * scale).sum((1, 2), keepdim=True)
        return update * (scale * (before / after.clamp(min=1e-20)).sqrt())
