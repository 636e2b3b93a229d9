"""The prior's network in floating point, and its optimiser."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from echodraft.drafting.prior import Prior
from training.examples import Batch, Examples
from training.recorder import FEATURE_ROWS, PRIOR_SCALE, PRIOR_SHAPE

BATCH_SIZE = 512
PEAK_RATE = 0.006
WARMUP_STEPS = 100
WEIGHT_DECAY = 0.02
# Against the gradient of a batch's summed loss. It keeps the steps of rare features small.
ADAM_EPSILON = 0.02


def to_weights(prior: Prior) -> torch.Tensor:
    return torch.from_numpy(prior / PRIOR_SCALE).float()


def to_prior(weights: torch.Tensor) -> Prior:
    return (weights * PRIOR_SCALE).round().to(torch.int16).numpy()


def initial_weights() -> torch.Tensor:
    """Most rows start at zero, so that one that no example has adds nothing to a logit."""
    random = np.random.default_rng(0)
    weights = np.zeros(PRIOR_SHAPE, np.float32)
    # Every candidate has one row of each of these two, so they serve as the hidden layer's bias.
    for name in ("depth", "seen"):
        weights[FEATURE_ROWS[name]] = random.normal(0.1, 0.1, PRIOR_SHAPE[1])
    weights[-1] = random.normal(-0.1, 0.4, PRIOR_SHAPE[1])
    return torch.from_numpy(weights)


def _sum_rows(weights: torch.Tensor, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """[len(counts), hidden]: the sums of consecutive groups of `rows`."""
    return functional.embedding_bag(rows, weights, counts.cumsum(0) - counts, mode="sum")


def logits(weights: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[examples, 1 + most candidates], padded with -inf. Column 0 is "none of them".

    `weights` is [features + 1, hidden]: the embeddings, then the output layer.
    """
    _, num_candidates, num_shared, shared, num_own, own = map(torch.from_numpy, batch)
    positions = _sum_rows(weights, shared, num_shared).repeat_interleave(num_candidates, dim=0)
    scores = (positions + _sum_rows(weights, own, num_own)).relu() @ weights[-1]
    present = torch.arange(num_candidates.max()) < num_candidates[:, None]
    padded = torch.full(present.shape, -torch.inf).masked_scatter(present, scores)
    return functional.pad(padded, (1, 0))


def _summed_loss(weights: torch.Tensor, batch: Batch) -> torch.Tensor:
    targets = torch.from_numpy(batch.targets)
    return functional.cross_entropy(logits(weights, batch), targets, reduction="sum")


def log_loss(prior: Prior, examples: Examples) -> float:
    """In nats an example, without the weights that the drafter learns while serving."""
    weights = to_weights(prior)
    batches = np.array_split(examples.starts(), -(-len(examples) // BATCH_SIZE))
    total = sum(_summed_loss(weights, examples.batch(starts)).item() for starts in batches)
    return total / len(examples)


def train(weights: torch.Tensor, rows: Sequence[int], examples: Examples, epochs: int) -> Prior:
    """Fit `rows` of `weights` with AdamW, at a rate that falls to zero. The others are frozen."""
    index = torch.tensor(rows)
    fitted = torch.nn.Parameter(weights[index])
    per_epoch = -(-len(examples) // BATCH_SIZE)
    optimizer = torch.optim.AdamW([fitted], PEAK_RATE, eps=ADAM_EPSILON, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - step / (epochs * per_epoch))
    )
    random = np.random.default_rng(0)
    for epoch in range(epochs):
        total = 0.0
        for starts in np.array_split(random.permutation(examples.starts()), per_epoch):
            loss = _summed_loss(weights.index_copy(0, index, fitted), examples.batch(starts))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"  epoch {epoch + 1}: log loss {total / len(examples):.4f}", flush=True)
    return to_prior(weights.index_copy(0, index, fitted.detach()))
