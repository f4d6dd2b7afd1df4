"""Read an input into rows. Nothing here loads a model or an image."""

from .dataset import Dataset, Options, Rows, join
from .formats import find_parts, locate_images, read_input

__all__ = ["Dataset", "Options", "Rows", "find_parts", "join", "locate_images", "read_input"]
