"""What a patched model does to the `Trainer` that it finds itself under."""
