"""How a model is run: the device, the precision, compilation and distributed training."""
