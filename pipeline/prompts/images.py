"""Finds a row's images, decodes them, and gives each its tokens in the prompt."""

import io
import re
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
import pyarrow as pa

from engine import Image
from pipeline.errors import JobError, RowError
from pipeline.sources import Columns

MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 14  # one among several is padded to a square
MAX_BYTES = 1 << 28
MAX_IMAGES = 256  # in a row
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # not those that call a program
KEYS = ("bytes", "image_url", "image", "url", "path")  # where datasets and chats keep an image


def detect_column(columns: Columns) -> str | None:
    named = re.compile(r"(image|img)s?([ _]?(path|file|url|byte)s?)?", re.IGNORECASE)
    found = [name for name in columns.schema.names if named.fullmatch(name.strip())]
    found = found or [field.name for field in columns.schema if _holds_files(field.type)]
    if len(found) > 1:
        raise JobError(f"It is ambiguous which of {found} holds the images. Set prompt.images.")
    return found[0] if found else None


def _holds_files(kind: pa.DataType) -> bool:
    item = getattr(kind, "value_type", kind)
    if pa.types.is_struct(item):
        return {field.name for field in item} == {"bytes", "path"}
    return item in (pa.binary(), pa.large_binary())


def sources_in(cell: Any) -> list[Any]:
    """A cell has none, one or a list."""
    found = map(source_of, cell if isinstance(cell, list) else [cell])
    return [source for source in found if source is not None]


def source_of(value: Any) -> Any:
    """Bytes, a path or a URL; None if it is empty."""
    while isinstance(value, dict) and any(key in value for key in KEYS):
        value = next((value[key] for key in KEYS if value.get(key) is not None), None)
    return None if value == "" else value


def read_image_file(path: Path) -> bytes | str:
    """Or why it cannot be read, in words that do not depend on where the data lies."""
    try:
        if not path.is_file():
            return "there is no such file, seen from the data file's folder"
        if path.stat().st_size > MAX_BYTES:
            return f"it has more than {MAX_BYTES:,} bytes"
        return path.read_bytes()
    except OSError as error:
        return str(error.strerror)


def decode(sources: list[Any], read: Callable[[str], bytes | str]) -> list[PIL.Image.Image]:
    if len(sources) > MAX_IMAGES:
        raise RowError("bad_image", f"the row has {len(sources)} images, and may have {MAX_IMAGES}")
    pictures, room = [], 4 * MAX_PIXELS
    for number, source in enumerate(sources, 1):
        try:
            with PIL.Image.open(io.BytesIO(_data(source, read)), formats=FORMATS) as picture:
                width, height = picture.size
                if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
                    limits = f"{MAX_PIXELS:,} in all and {MAX_SIDE:,} on a side"
                    raise ValueError(f"it has {width} x {height} pixels, and may have {limits}")
                if (room := room - width * height) < 0:
                    raise ValueError(f"a row may have {4 * MAX_PIXELS:,} pixels in all")
                pictures.append((PIL.ImageOps.exif_transpose(picture) or picture).convert("RGB"))
        except PIL.UnidentifiedImageError:  # its own message has an address in memory
            raise RowError("bad_image", f"image {number} is no {', '.join(FORMATS)}") from None
        except (MemoryError, ConnectionError):  # these would not recur
            raise
        except Exception as error:  # each of Pillow's decoders raises its own types
            raise RowError("bad_image", f"image {number} cannot be used: {error}") from None
    return pictures


def _data(source: Any, read: Callable[[str], bytes | str]) -> bytes:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise ValueError(f"it is {type(source).__name__}, not a path, bytes or a data URL")
    if source.startswith("data:"):
        with urllib.request.urlopen(source) as response:
            return response.read()
    if "://" in source:
        raise ValueError("URLs are not fetched; download it and give its path")
    if isinstance(data := read(source), str):
        raise ValueError(f"{source[:300]}: {data}")
    return data


def expand(
    ids: list[int], placeholder: int, images: list[Image]
) -> tuple[list[int], tuple[tuple[int, Image], ...]]:
    """Repeats each placeholder to its image's length, and says where each image starts."""
    if (count := ids.count(placeholder)) != len(images):
        raise RowError("bad_row", f"the prompt has {count} image tokens for {len(images)} images")
    expanded: list[int] = []
    placed: list[tuple[int, Image]] = []
    for token in ids:
        if token == placeholder:
            placed.append((len(expanded), image := images[len(placed)]))
            expanded += [token] * (image.tokens - 1)
        expanded.append(token)
    return expanded, tuple(placed)
