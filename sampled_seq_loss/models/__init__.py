"""Keras models around a head.

`model.SequenceModel` runs the steps of `fit` and `evaluate`. For each, `batches` lines the labels
up with the states, and `step_check` keeps a fault from the weights and the figures. `serving` has
what it shares with the `recommender`. `conversion` makes such a model of a plain one, and
`plain_model` goes the other way.
"""
