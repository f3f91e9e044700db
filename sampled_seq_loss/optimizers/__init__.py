"""Row-wise updates.

`row_adam.RowAdam` and `loss_scaling.RowLossScaleOptimizer` keep a sparse gradient sparse, so that
a step costs the rows that it touches and not the whole table.
"""
