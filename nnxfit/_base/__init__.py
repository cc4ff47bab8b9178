"""Small tools that every layer uses. None knows about training."""
