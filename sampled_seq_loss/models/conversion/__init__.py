"""`from_model`: trains a Keras model that was written without this library.

The model is never rebuilt. A `trunk` runs it as far as its `final_layer`, `shared_head` stands in
for that layer, and `trainer` joins the two. `kernel_cache` holds that layer's kernel as rows.

Beforehand, `probing` runs the model on `example_inputs` to find that layer, `tail` reads what
happens to the logits after it, and `own_loss` compares the model's loss with the trainer's.
"""
