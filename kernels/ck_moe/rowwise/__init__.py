"""Ops that work row by row: softmax and smooth-quant."""
