from lessons.solutions import t27
from xtrain import ops, tensor


def broadcasts(logprobs, rewards):
    return -(logprobs.sum(-1, keepdim=True) * rewards).mean()


def through_numpy(logprobs, rewards):
    return tensor(-(logprobs.numpy().sum(-1) * rewards.numpy()).mean())


def standardised(axis, small=1e-6):
    def advantages(rewards):
        centred = rewards - rewards.mean(axis, keepdims=True)
        return centred / (rewards.std(axis, keepdims=True) + small)

    return advantages


def in_place(rewards):
    rewards[:] = t27.advantages(rewards)
    return rewards


def clipped_with(mistake):
    def clipped_loss(new, old, advantage, mask, clip):
        ratio = ops.exp(old - new if mistake == "upside down" else new - old)
        clip = 0.2 if mistake == "fixed" else clip
        clamped = ratio.clamp(1 - clip, 1 + clip)
        gain = {
            "no clip": ratio * advantage,
            "clamp only": clamped * advantage,
            "minimum first": ops.minimum(ratio, clamped) * advantage,
            "detached": ops.minimum(ratio.detach() * advantage, clamped * advantage),
        }.get(mistake, ops.minimum(ratio * advantage, clamped * advantage))
        return {
            "no mask": -gain.mean(),
            "mean": -(gain * mask).mean(),
            "each reply": -((gain * mask).sum(-1) / mask.sum(-1)).mean(),
        }.get(mistake, -(gain * mask).sum() / mask.sum())

    return clipped_loss


def kl_over_all_positions(new, reference, mask):
    return (ops.exp(reference - new) - 1 - (reference - new)).mean()


def dpo_with(mistake):
    def dpo_loss(new, reference, beta):
        change = new if mistake == "no reference" else new - reference
        change = change.mean(-1) if mistake == "token mean" else change.sum(-1)
        margin = beta * (change[:, 0] - change[:, 1])
        if mistake == "unstable":
            return -ops.log(ops.sigmoid(margin)).mean()
        if mistake == "beta outside":
            return -beta * ops.logsigmoid(margin / beta).mean()
        margin = {"swapped": -margin, "mean first": margin.mean()}.get(mistake, margin)
        return -ops.logsigmoid(margin).mean()

    return dpo_loss


WRONG = [
    ("reinforce_loss", lambda x, rewards: (x.sum(-1) * rewards).mean(), "sign is wrong"),
    ("reinforce_loss", lambda x, rewards: -(x.sum(-1) * rewards).sum(), "sum over the replies"),
    ("reinforce_loss", lambda x, rewards: -(x.mean(-1) * rewards).mean(), "sum over its tokens"),
    ("reinforce_loss", lambda x, rewards: -(x.sum(-1).exp() * rewards).mean(), "with no exp"),
    ("reinforce_loss", lambda x, rewards: -x.sum(-1) * rewards, "should be one number"),
    ("reinforce_loss", lambda x, r: t27.reinforce_loss(x, r - r.mean()), "as they are given"),
    ("reinforce_loss", broadcasts, "every reply met every reward"),
    ("reinforce_loss", through_numpy, "cut the tape"),
    ("advantages", standardised(None), "taken together"),
    ("advantages", standardised(0), "a group is a row"),
    ("advantages", standardised(1, small=0), "0 / 0"),
    ("advantages", lambda x: x - x.mean(1, keepdims=True), "division by the standard deviation"),
    ("advantages", lambda x: (x - x.mean(1, keepdims=True)) / x.std(), "that of all the groups"),
    ("advantages", in_place, "Return a new array"),
    ("clipped_loss", clipped_with("no clip"), "nothing was clipped"),
    ("clipped_loss", clipped_with("clamp only"), "only clamped"),
    ("clipped_loss", clipped_with("minimum first"), "may be negative"),
    ("clipped_loss", clipped_with("upside down"), "exp(new - old)"),
    ("clipped_loss", clipped_with("fixed"), "clip = 0.1"),
    ("clipped_loss", clipped_with("no mask"), "mask was not used"),
    ("clipped_loss", clipped_with("mean"), "mask's sum"),
    ("clipped_loss", clipped_with("each reply"), "every token weighs the same"),
    ("clipped_loss", clipped_with("detached"), "cut off from the tape"),
    ("kl_penalty", lambda new, old, mask: t27.kl_penalty(old, new, mask), "upside down"),
    ("kl_penalty", lambda new, old, mask: (new - old).sum() / mask.sum(), "without r - 1"),
    ("kl_penalty", lambda *given: -t27.kl_penalty(*given), "never negative"),
    ("kl_penalty", kl_over_all_positions, "mask's sum"),
    ("dpo_loss", dpo_with("no reference"), "reference was not subtracted"),
    ("dpo_loss", dpo_with("token mean"), "sum over its tokens"),
    ("dpo_loss", dpo_with("swapped"), "changed places"),
    ("dpo_loss", dpo_with("beta outside"), "inside the sigmoid"),
    ("dpo_loss", dpo_with("mean first"), "margins were averaged"),
    ("dpo_loss", dpo_with("unstable"), "ops.logsigmoid"),
    ("dpo_loss", lambda new, reference, beta: t27.dpo_loss(new, reference, 1), "beta is missing"),
]
