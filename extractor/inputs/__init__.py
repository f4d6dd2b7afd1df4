"""Read an input into rows. Nothing here loads a model or an image."""

from .dataset import Dataset, Options, Rows
from .formats import locate_images, read_input

__all__ = ["Dataset", "Options", "Rows", "locate_images", "read_input"]
