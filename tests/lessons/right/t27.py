import numpy as np

from xtrain import ops, tensor


def by_a_ratio(logprobs, rewards):
    """Another number, with the same gradient."""
    return (ops.exp(logprobs - logprobs.detach()) * -rewards[:, None]).sum() / len(rewards)


def as_pytorch_would(rewards):
    return [(row - row.mean()) / (row.std(ddof=1) + 1e-4) for row in rewards]


def row_by_row(rewards):
    return np.array([(row - row.mean()) / (row.std() or 1) for row in rewards])


def by_the_sign(new, old, advantage, mask, clip):
    ratio = new.exp() / old.exp()
    ratio = ops.where(advantage > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))
    return (-advantage * ratio * mask / mask.sum()).sum()


def from_probabilities(new, reference, mask):
    """Off the mask r is 1, so those terms are 0 anyway."""
    r = reference.exp() / new.exp()
    return (r - r.log() - 1).sum() / mask.sum()


def as_a_choice_of_two(new, reference, beta):
    rewards = beta * new.sum(2) - beta * reference.sum(2)
    return ops.cross_entropy(rewards, tensor([0] * len(new)))


RIGHT = [
    ("reinforce_loss", by_a_ratio),
    ("advantages", as_pytorch_would),
    ("advantages", row_by_row),
    ("clipped_loss", by_the_sign),
    ("kl_penalty", from_probabilities),
    ("dpo_loss", as_a_choice_of_two),
]
