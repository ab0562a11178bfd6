"""What a model takes on a device, worked out from its config and the settings alone."""
