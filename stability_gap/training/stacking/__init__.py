"""Train several seeds of one configuration as one batched model, to fill a GPU."""
