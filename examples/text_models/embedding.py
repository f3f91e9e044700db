"""An input embedding that can also serve as the output table."""

import keras


def tied_embedding(vocab_size: int, hidden_size: int) -> keras.layers.Embedding:
    """Short rows, so that tied logits start small beside the bias."""
    initializer = keras.initializers.RandomNormal(stddev=0.5 * hidden_size**-0.5)
    return keras.layers.Embedding(vocab_size, hidden_size, embeddings_initializer=initializer)
