"""The one way to submit requests, read their outputs and abort them, for threads and asyncio."""
