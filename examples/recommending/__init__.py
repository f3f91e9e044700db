"""The parts of `recommend.py`.

`reading` opens a file as `event_tables` or as `sequence_lines`, and `times` orders its events.
`splitting` holds some of them out, and `catalogue` numbers the items and reads their attributes.
`sasrec` is the model, `fitting` trains and scores it, and `model_folder` saves it.
"""
