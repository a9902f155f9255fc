from xtrain import ops


def reinforce_loss(logprobs, rewards):
    return -(logprobs.sum(-1) * rewards).mean()


def advantages(rewards):
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    return centred / (rewards.std(axis=1, keepdims=True) + 1e-6)


def clipped_loss(new, old, advantage, mask, clip):
    ratio = ops.exp(new - old)
    # The minimum comes after the multiplication, since an advantage may be negative.
    gain = ops.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -(gain * mask).sum() / mask.sum()


def kl_penalty(new, reference, mask):
    log_ratio = reference - new
    return ((ops.exp(log_ratio) - 1 - log_ratio) * mask).sum() / mask.sum()


def dpo_loss(new, reference, beta):
    rewards = beta * (new - reference).sum(-1)  # (B, 2)
    return -ops.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()
