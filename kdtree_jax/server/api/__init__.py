"""The wire formats. A body turns into the engine's requests, and a reply into JSON or events."""
