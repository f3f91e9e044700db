"""The Keras layer, model and metrics.

`head.SampledSoftmax` owns the table, and `model.SequenceModel` connects it to `compile` and `fit`.
A metric is a module like `perplexity`, and `evaluation` feeds it the real tokens. `conversion`
makes such a model of a plain one, and `plain_model` goes the other way. The other modules are
parts of the model.
"""
