import numpy as np

from lessons.judge import compare, require
from xtrain import Tensor, float32, tensor


def _loss_and_gradient(function, logprobs, *others):
    """The gradient is that of the first argument. Arrays among the others become tensors."""
    first = tensor(logprobs, float32, requires_grad=True)
    loss = function(first, *(tensor(x, float32) if np.ndim(x) else x for x in others))
    require(loss is not None, "The result is None.\nLikely cause: a missing `return`.")
    require(
        isinstance(loss, Tensor) and loss.requires_grad,
        "Backward cannot go from the result to the model.\nLikely cause: `.numpy()`, `.item()` or "
        "`.detach()` has cut the tape. Use tensor ops throughout.",
    )
    require(loss.shape == (), f"The loss has shape {loss.shape}, and should be one number.")
    loss.backward()
    return loss.item(), first.grad.numpy()


def _replies(lengths, seed):
    """A mask (N, T) whose replies start at position 1, and log-probabilities that are 0 off it."""
    places = np.arange(max(lengths) + 1)
    mask = (places > 0) & (places <= np.array(lengths)[:, None])
    return mask * 1.0, -np.random.default_rng(seed).uniform(1, 3, mask.shape) * mask


def check_reinforce_loss(reinforce_loss):
    for lengths, rewards in [([3, 1, 2, 3], [1, 0, -2, 0.5]), ([4, 2], [3, 5]), ([2], [2])]:
        mask, logprobs = _replies(lengths, 0)
        _, grad = _loss_and_gradient(reinforce_loss, logprobs, rewards)
        count, rewards = len(lengths), np.array(rewards, float)
        expected = -rewards[:, None] / count * mask
        causes = {
            "the sign is wrong. The optimizer lowers the loss, and reward should rise": -expected,
            "that is the sum over the replies, and not their mean": expected * count,
            "a reply's log-probability is the sum over its tokens, and not the mean": (
                expected / mask.shape[1]
            ),
            "a reply was divided by its length": expected / mask.sum(1, keepdims=True),
            "every reply met every reward, as when (N, 1) is broadcast against (N,)": (
                -rewards.mean() / count * mask
            ),
            "the mean reward was subtracted. Weigh by the rewards as they are given": (
                expected + rewards.mean() / count * mask
            ),
        }
        given = f"replies of lengths {lengths} and rewards {rewards.tolist()}"
        hint = "sum each row of `logprobs` first, and multiply that, with no exp, by its reward"
        compare(grad * mask, expected, given, causes, hint, "the gradient of `logprobs`")


def check_advantages(advantages):
    for rewards in [
        [[1, 0, 0, 0], [1, 1, 1, 0], [5, 9, 6, 0]],
        [[0, 1, 0], [3, 2, 7], [0.1, 0, 0.3]],
        [[1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 0, 1]],
    ]:
        given, rewards = f"rewards {rewards}", np.array(rewards, float)
        with np.errstate(all="ignore"):
            found = advantages(passed := rewards.copy())
        require((passed == rewards).all(), "The rewards were changed. Return a new array.")

        def standard(axis, ddof=0, x=rewards):
            centred = x - x.mean(axis, keepdims=True)
            return centred / (x.std(axis, ddof=ddof, keepdims=True) + 1e-6)

        centred = rewards - rewards.mean(1, keepdims=True)
        causes = {
            "a group whose rewards are equal gave 0 / 0": lambda x: not np.isfinite(x).all(),
            "all the groups were taken together": standard(None),
            "a group is a row, and not a column": standard(0),
            "the division by the standard deviation is missing": centred,
            "it was divided by the variance": centred / (rewards.var(1, keepdims=True) + 1e-6),
            "the standard deviation is that of all the groups": centred / rewards.std(),
        }
        # PyTorch's `std` divides by one less than the count, and that is in use too.
        is_unbiased = np.shape(found) == rewards.shape and np.allclose(found, standard(1, 1), 2e-3)
        hint = "take the mean and the standard deviation with axis=1 and keepdims=True"
        compare(found, standard(1, int(is_unbiased)), given, causes, hint, tolerance=2e-3)


def check_clipped_loss(clipped_loss):
    mask, old = _replies([5, 5, 2, 1], 0)
    advantage = np.array([[1.5], [-1], [2], [-0.3]])
    ratios = np.array([1, 0.5, 0.85, 1.05, 1.15, 1.7]) ** mask
    for ratio, clip, words in [
        (ratios, 0.2, "ratios from 0.5 to 1.7"),
        (ratios, 0.1, "ratios from 0.5 to 1.7"),
        (np.ones_like(mask), 0.2, "ratios of exactly 1, as in a round's first update"),
    ]:
        new = old + np.log(ratio)
        loss, grad = _loss_and_gradient(clipped_loss, new, old, advantage, mask, clip)
        clamped = ratio.clip(1 - clip, 1 + clip)
        gain = np.minimum(ratio * advantage, clamped * advantage)

        def as_loss(x):
            return -(x * mask).sum() / mask.sum()

        causes = {
            "the sign is wrong. The loss is minus the gain": -as_loss(gain),
            "nothing was clipped": as_loss(ratio * advantage),
            "the ratio was only clamped. A token that has moved the wrong way must keep its "
            "gradient, and that takes the minimum": as_loss(clamped * advantage),
            "the minimum was taken before multiplying by the advantage, which may be negative": (
                as_loss(np.minimum(ratio, clamped) * advantage)
            ),
            "the mask was not used": -gain.mean(),
            "the gain was not multiplied by the mask": -gain.sum() / mask.sum(),
            "it was divided by all the positions, and not by the mask's sum": -(gain * mask).mean(),
            "each reply was averaged by itself. Here every token weighs the same": (
                -((gain * mask).sum(1) / mask.sum(1)).mean()
            ),
        }
        given = f"clip = {clip} and {words}"
        hint = "the ratio is exp(new - old), and the clamp is from 1 - clip to 1 + clip"
        compare(loss, as_loss(gain), given, causes, hint, "the loss")
        is_free = ratio * advantage <= clamped * advantage
        expected = -ratio * advantage * is_free * mask / mask.sum()
        hint = "the loss is right, so a part of it is cut off from the tape"
        compare(grad, expected, given, hint=hint, what="the gradient of `new`")


def check_kl_penalty(kl_penalty):
    for lengths in [4, 1, 2], [2, 5]:
        (mask, new), (_, reference) = _replies(lengths, 0), _replies(lengths, 1)
        loss, grad = _loss_and_gradient(kl_penalty, new, reference, mask)
        d, count = reference - new, mask.sum()
        terms = np.exp(d) - 1 - d
        causes = {
            "the ratio is upside down. It is the reference's over the policy's": (
                (np.exp(-d) - 1 + d).sum() / count
            ),
            "that is -log r alone, without r - 1": -d.sum() / count,
            "the 1 was not subtracted": terms.sum() / count + 1,
            "it was divided by all the positions, and not by the mask's sum": terms.mean(),
            "that is the sum, and not the mean": terms.sum(),
            "the sign is wrong. A penalty is never negative": -terms.sum() / count,
        }
        given, hint = f"replies of lengths {lengths}", "log r is `reference - new`"
        compare(loss, terms.sum() / count, given, causes, hint, "the penalty")
        hint = "the penalty is right, so a part of it is cut off from the tape"
        compare(grad, (1 - np.exp(d)) / count, given, hint=hint, what="the gradient of `new`")


def check_dpo_loss(dpo_loss):
    for lengths, beta, lead in [([3, 1, 2, 4, 2, 2], 0.5, 0), ([2, 3], 0.1, 0), ([2, 3], 1, -200)]:
        mask, new = (x.reshape(-1, 2, x.shape[1]) for x in _replies(lengths, 0))
        reference = _replies(lengths, 1)[1].reshape(new.shape)
        new[:, 0, 1] += lead
        with np.errstate(all="ignore"):
            loss, grad = _loss_and_gradient(dpo_loss, new, reference, beta)

        def margins(x, beta=beta):
            return beta * (x[:, 0] - x[:, 1]).sum(-1)

        def as_loss(margin):
            return np.logaddexp(0, -margin).mean()

        change = new - reference
        margin = margins(change)
        causes = {
            "the sigmoid became 0 before its logarithm was taken. Use `ops.logsigmoid`": (
                lambda x: not np.isfinite(x)
            ),
            "the chosen reply and the rejected one have changed places": as_loss(-margin),
            "the sign is wrong. The loss is minus the log-probability": -as_loss(margin),
            "the reference was not subtracted": as_loss(margins(new)),
            "beta is missing": as_loss(margin / beta),
            "beta belongs inside the sigmoid": beta * as_loss(margin / beta),
            "a reply's log-probability is the sum over its tokens, and not the mean": (
                as_loss(margin / new.shape[2])
            ),
            "the margins were averaged, where the pairs' losses should be": as_loss(margin.mean()),
            "that is the sum over the pairs, and not their mean": len(margin) * as_loss(margin),
        }
        given = f"beta = {beta} and margins of {margin.round(2).tolist()}"
        hint = "sum over the tokens to get (B, 2), and take column 1 from column 0"
        compare(loss, as_loss(margin), given, causes, hint, "the loss")
        pull = beta / (1 + np.exp(margin)) / len(margin)
        expected = pull[:, None, None] * np.array([[-1], [1]]) * mask
        hint = "the loss is right, so a part of it is cut off from the tape"
        compare(grad * mask, expected, given, hint=hint, what="the gradient of `new`")
