"""Errors, and what TensorFlow and Keras make hard.

`checks` validates what is known while tracing, and `guards` what depends on the data. `runtime`
holds the ops that differ under XLA. `private_apis` is the only module that may use a private part
of TensorFlow or Keras, or patch one of their objects. Nothing here imports another subpackage.
"""
