"""The library: model, kernels, data, training and engine. It never imports Ray."""
