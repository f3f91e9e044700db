"""`resize_vocabulary`.

`copying` makes a model of the new size from the old one's config, and `transfer` fills it with the
old weights and the optimiser's state. `resize` does both, and checks the result.
"""
