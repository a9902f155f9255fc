"""One right answer to each exercise. Try your own first: the checks say what is wrong."""
