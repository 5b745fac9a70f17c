"""The policy's network: the equations of the paper, without any training or inference logic."""
