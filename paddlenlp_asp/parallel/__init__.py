"""Where this rank's part of a weight lives, and how ranks agree."""
