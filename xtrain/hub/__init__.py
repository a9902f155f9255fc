"""Hugging Face model folders, in and out. docs/formats.md says what is supported."""

from xtrain.hub.folder import download, member, read_folder, write_folder

__all__ = ["download", "member", "read_folder", "write_folder"]
