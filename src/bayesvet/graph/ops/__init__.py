"""The operations of the graph: their shapes, NumPy evaluation and derivatives."""
