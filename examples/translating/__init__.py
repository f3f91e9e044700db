"""The parts of `translate.py`.

`choices` has its flags, and settles what they leave open. `transformer_loop` trains through
`from_model`, and `gru_loop` in a step of its own. A `translator` turns text into text, with a model
that was just trained or is loaded from its checkpoint. `scores` judges it, and `export` serves it.
"""
