"""The public losses.

Start at `sampled.sampled_softmax_loss`, which packs, draws, scores and reduces. `scoring` chooses
between the tuned code in `fused` and TensorFlow's op in `reference`, and `objectives` holds the
formulas. `full` has the exact losses, and `guided` the exact loss with a sampled gradient.
`masked_softmax`, `ctc` and `from_logits` take logits that the caller already has.
"""
