"""Plain bytes that are not on a device."""
