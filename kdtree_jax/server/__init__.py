"""The HTTP server. `api/` has the wire formats, and the rest carries them to the engine."""
