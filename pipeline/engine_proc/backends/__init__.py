"""The back ends, which run a step on a device. `Platform.backend` names each one's module."""
