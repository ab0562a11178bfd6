"""What each kind of device offers. Only this package and the back ends know a device by name."""
