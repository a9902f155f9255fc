"""A model that the user wrote: what is asked of it, and what it can do."""
