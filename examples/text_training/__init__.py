"""How the text examples train.

`options` has their common flags, and `splits` and `windows` prepare the data. A `trainer` takes and
times the steps; `keras_loop` has those that use `fit`, and `scoring` gives the others their
perplexity. `resuming` runs a trainer to the last epoch, with `checkpoints` and a `progress` bar.
`comparison` runs one for each loss, for the demo.
"""
