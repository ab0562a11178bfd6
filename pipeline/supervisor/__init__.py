"""The supervisor: loads the models, and starts and restarts processes. It carries no tokens."""
