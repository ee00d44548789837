"""A GPU as a lane."""
