"""A looped model that trains in seconds, and an honest test of when it should stop."""
