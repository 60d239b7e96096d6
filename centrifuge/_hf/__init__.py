"""What two methods need of transformers: its attention interface, its masks, and wrappers for its methods."""
