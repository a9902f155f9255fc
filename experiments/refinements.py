"""Muon with any of four published refinements, for the ablations that decide which xtrain keeps."""

import math
from typing import NamedTuple

import xtrain
from xtrain import Tensor, ops, optim
from xtrain.optim.muon import NEWTON_SCHULZ, POLAR_EXPRESS


class Refinements(NamedTuple):
    split_qkv: bool = False  # orthogonalise the queries', keys' and values' matrices separately
    polar_express: bool = False  # other coefficients in each iteration (arXiv 2505.16932)
    normuon: bool = False  # a second moment for each neuron (arXiv 2510.05491)
    cautious: bool = False  # decay only the weights that the update also shrinks (arXiv 2510.12402)


PUBLISHED = Refinements(split_qkv=True, polar_express=True, normuon=True, cautious=True)


class RefinedMuon(optim.Muon):
    def __init__(self, model, config, refinements: Refinements):
        self.refinements = refinements
        super().__init__(model, config)

    def parts(self, x: Tensor) -> Tensor:
        """In the speedrun family, only `qkv` has three times as many rows as columns."""
        _, rows, columns = x.shape
        is_split = self.refinements.split_qkv and rows == 3 * columns
        return x.reshape(-1, columns, columns) if is_split else x

    def init_state(self, weight):
        state = super().init_state(weight)
        if self.refinements.normuon:
            count, rows, columns = self.parts(weight).shape
            state["square"] = ops.zeros(len(weight), count // len(weight) * max(rows, columns))
        return state

    def rule(self, weight, grad, state, hyper):
        momentum = state["momentum"] = grad + hyper.momentum * (state["momentum"] - grad)
        nesterov = grad + hyper.momentum * (momentum - grad)
        if xtrain.backend.current().dtype == xtrain.bfloat16:
            nesterov = nesterov.to(xtrain.bfloat16)
        x = self.parts(state.write_with(nesterov))
        steps = POLAR_EXPRESS if self.refinements.polar_express else NEWTON_SCHULZ
        x = Tensor(optim.orthogonalize(x.array, steps)).to(xtrain.float32)
        _, rows, columns = x.shape
        if self.refinements.normuon:
            square = (x * x).mean(2 if rows >= columns else 1, keepdim=True)
            state["square"] = 0.95 * state["square"] + 0.05 * square.reshape(len(weight), -1)
            scale = state["square"].reshape(square.shape).clamp(min=1e-10).rsqrt()
            before, after = (y.sum((1, 2), keepdim=True) for y in (square, square * scale * scale))
            x = x * (scale * (before / after.clamp(min=1e-20)).sqrt())  # which keeps the norm
        direction = math.sqrt(max(1, rows / columns)) * x.reshape(weight.shape)
        decayed = weight * (direction * weight >= 0) if self.refinements.cautious else weight
        return weight - hyper.lr * (direction + hyper.weight_decay * decayed)
