"""`from_model`: trains a Keras model that was written without this library.

The model is never rebuilt. A `trunk` calls it, and stops the call where it reaches its
`final_layer`. `shared_head` stands in for that layer, `trainer` joins the two, and
`synchronizing` writes the layer's weights back. Beforehand, `probing` runs the model on
`example_inputs` to find that layer, and `tail` checks that nothing after it changes the logits.
"""
