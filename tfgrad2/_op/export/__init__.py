"""Storing ops by name, in SavedModels and Keras files. docs/reference/saving.md defines the format."""
