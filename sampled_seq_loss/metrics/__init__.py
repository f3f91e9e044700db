"""`perplexity` and the `ranking` metrics, which need no logits.

`token_metrics` updates the metrics of a `compile`. It feeds the user's own in chunks, in the form
that `metric_inputs` describes.
"""
