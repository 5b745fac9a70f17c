"""Where and how a model runs: devices, precision, compilation and several processes."""
