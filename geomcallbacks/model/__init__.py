"""Reading a model without changing it: data, isolation, layers, pooling and losses."""
