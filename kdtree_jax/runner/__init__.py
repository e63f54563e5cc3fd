"""The device's arrays, and the compiled programs that work on them."""
