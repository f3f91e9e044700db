"""Who draws which candidates.

`drawing.draw` groups the tokens, asks a sampler, checks its answer and adds the `likely` classes.
`scouts` is the default sampler, which scores a `pool`, and `sizes` has the default sample size.
`request` says what a sampler is. `samplers`, `learned`, `in_batch` and `guided` hold the public
ones, and `counting`, `bias` and `partition` help to set them up.
"""
