"""The step, SGSD, the metric, stacks of networks and the loops that run them."""
