"""Top-k, ranks and decoding.

`choices` reads which classes may be picked, and `picking` finds the best of them or draws one.
`top_classes.top_k` does that once, and `decoding.decode` at every step of a `beam`.
`ranks.label_ranks` counts the classes that come before each label.
"""
