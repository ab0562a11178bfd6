"""Static shapes: the graph that XLA and Neuron compile, and the padded passes that it runs."""
