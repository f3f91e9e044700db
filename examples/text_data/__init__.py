"""From text files to padded batches of ids.

`files` reads words, `vocabulary` numbers them, and `batching` pads them. For translation, `pairs`
reads the sentences, `splitting` cuts them into words or subwords, `bitext` holds their ids, and
`lexicon` finds each word's likely translations. `standard_library` is the text of the demo.
"""
