"""The routes with which a trainer pauses the engine and gives it new weights."""
