"""Padded or ragged input to tokens, and back.

`packing.pack` validates a `[B, T]` batch and lists its N real tokens as `tokens.Tokens`, so that
padding costs nothing later. `reduction.reduce` turns N losses into the result that the caller asked
for. The other modules each read one kind of argument.
"""
