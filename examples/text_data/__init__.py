"""From text files to padded batches of ids. Nothing here needs TensorFlow.

`files` reads words, `vocabulary` numbers them, and `batching` pads them. For translation, `bitext`
holds sentence pairs, and `lexicon` finds each word's likely translations. `standard_library` is the
text of the demo.
"""
