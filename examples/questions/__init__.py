"""A multiple-choice benchmark at every depth of a looped model."""
