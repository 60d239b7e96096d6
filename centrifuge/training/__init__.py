"""Private: the replay engine, token selection and the loss. Nothing here knows transformers."""
