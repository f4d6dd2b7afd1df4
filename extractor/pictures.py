"""The one decoder: an image file's bytes to the picture that a viewer shows."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from ..store.errors import InputError

MAX_PIXELS = 160_000_000
THUMBNAIL_EDGE = 160
# Pillow can hand other formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_picture(data: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Read only the header."""
    if not data:
        raise InputError("the file is empty")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise InputError(f"the image has more than {max_pixels:,} pixels") from None
    except Exception:
        raise InputError(f"the file is not an image in a known format ({', '.join(FORMATS)})") from None
    if image.width * image.height > max_pixels:
        raise InputError(f"the image has more than {max_pixels:,} pixels")
    return image


def decode(data: bytes) -> Image.Image:
    """8-bit RGB, turned upright by its EXIF tag, with transparency over white."""
    image = open_picture(data)
    try:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips deep samples instead of scaling them
            samples = np.asarray(image, np.float64)
            peak = 65535 if image.mode != "F" else 1 if samples.max() <= 1 else 255
            image = Image.fromarray((samples * 255 / peak).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:
        raise InputError(f"the image cannot be decoded: {error}") from error


def thumbnail(image: Image.Image) -> bytes:
    scale = min(1.0, THUMBNAIL_EDGE / max(image.size))
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    buffer = io.BytesIO()
    image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2.0).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
