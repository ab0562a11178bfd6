"""What each kind of device offers, known without loading torch."""
