"""What differs between Keras packages and releases, and their private names."""
