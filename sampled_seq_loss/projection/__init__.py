"""The table, its logits, and passes over all classes.

`table.Table` is what the library needs of the `[V, H]` rows and the bias. `logits.Scorer` is the
one place that makes a logit from them. `blocks.Walk` visits the classes a block at a time, for
`softmax` and `exact` here, and for ranks and searches in `search`. `inputs.pack_inputs` reads a
loss's table and batch together.
"""
