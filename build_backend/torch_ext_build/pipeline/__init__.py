"""The steps from a request to a finished wheel."""
