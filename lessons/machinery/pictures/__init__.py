"""The diagrams, kept here so that the code in a lesson is only what it teaches."""
