"""The head: `head.SampledSoftmax` owns the table, and `head_methods` are its searches.

Its table may be an embedding's (`tying`), or come from a `tower`. `dense_layers` converts it to and
from Keras's own layers.
"""
