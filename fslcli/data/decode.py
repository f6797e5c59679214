"""The one image decoder: any file that people call a picture, to upright 8-bit RGB."""

import io
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fslcli.data.folders import as_text
from fslcli.errors import UserError
from fslcli.settings.images import MAX_PIXELS, BackboneSpec

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")

Picture = str | Path | bytes | np.ndarray

# Our own limit is checked before any pixel is decoded.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@cache
def _formats() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        return FORMATS
    pillow_heif.register_heif_opener()
    return (*FORMATS, "HEIF")


def open_picture(picture: Picture, side: int, name: object = None) -> Image.Image:
    """The upright RGB image. A large JPEG is decoded at a fraction of its size, but 1.5 times `side` or more."""
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture)
    name = name or ("An encoded image" if isinstance(picture, bytes) else picture)
    try:
        with Image.open(
            io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_formats()
        ) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (3 * side // 2, 3 * side // 2))
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.DecompressionBombError:
        raise UserError(
            f"{name} has more than {MAX_PIXELS // 10**6} megapixels. Shrink it."
        ) from None
    except Image.UnidentifiedImageError:
        if str(name).lower().endswith((".heic", ".heif")) and "HEIF" not in _formats():
            raise UserError(
                f"{name} is HEIC, which needs an optional decoder: pip install pillow-heif"
            ) from None
        raise UserError(f"{name} is not an image in a format that fsl reads.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UserError(
            f"{name} cannot be read: {getattr(error, 'strerror', None) or error}."
        ) from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these to white or black.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray(np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_square(image: Image.Image, side: int, fit: str) -> np.ndarray:
    """[side, side, 3] of uint8."""
    width, height = image.size
    short = min(width, height)
    box = ((width - short) / 2, (height - short) / 2, (width + short) / 2, (height + short) / 2)
    return np.asarray(
        image.resize((side, side), Image.Resampling.BICUBIC, box if fit == "crop" else None, 3.0)
    )


def load_square(path: str, spec: BackboneSpec) -> np.ndarray:
    """An image file as a backbone takes it: uint8 [side, side, 3]."""
    return to_square(open_picture(path, spec.side, as_text(path)), spec.side, spec.fit)
