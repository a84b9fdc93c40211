"""Divides a whole batch among the ranks, as a feed would have dealt it."""

import torch

from rljob_worker.core.dealing import deal


def divided(batch, place, ranks):
    def arrays(index):
        one = batch.select([index])
        tensors = {"tokens": one.tokens.int(), "loss_mask": one.loss_mask, **one.per_token}
        tensors |= {} if one.experts is None else {"experts": one.experts}
        return {name: values.numpy() for name, values in tensors.items()}

    groups = [list(map(arrays, members)) for members in batch.group_members()] if ranks.is_first else []
    return deal(groups, place, ranks, batch.whole_groups, batch.images).with_per_sequence(**batch.per_sequence)


def in_turns(ranks):
    """A placement that no engine would choose, so that most sequences must travel."""
    return lambda batch: torch.arange(len(batch)) % ranks.size


def own_tokens(share, batch):
    """Where a share's values are in the whole batch's per-token tensors."""
    return batch.token_indices((share.holders == share.ranks.rank).nonzero()[:, 0])
