"""The pages of a TIFF."""

import io
import itertools

import numpy as np
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from sightserve.engines.errors import RequestError
from sightserve.engines.pictures import check_size, upright_rgb
from sightserve.engines.prompt import Size

KINDS_OF_PAGE = (0, 2, 3)  # other frames are thumbnails and masks
WHITE_IS_ZERO, UNSIGNED = 0, 1

TiffImagePlugin.READ_LIBTIFF = True  # Pillow's own decoder garbles 16-bit planes


class Tiff:
    def __init__(self, data: bytes, max_pages: int) -> None:
        """Stops counting once there are too many pages."""
        self._file = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
        tags = self._file.tag_v2  # of whichever frame is current
        frames = (
            number
            for number, _ in enumerate(ImageSequence.Iterator(self._file))
            if tags.get(Tag.NewSubfileType, 0) & 0b111 in KINDS_OF_PAGE
        )
        self._frames = list(itertools.islice(frames, max_pages + 1))
        if not self._frames:
            message = "The file holds only a thumbnail that can be read. Export a raw photo as JPEG."
            raise RequestError(message, code="invalid_image_format")
        # Pillow only warns of a directory that is cut short, and takes it for the last.
        if len(self._frames) <= max_pages and tags.next:
            raise EOFError

    def __len__(self) -> int:
        return len(self._frames)

    def size(self, index: int) -> Size:
        """With square pixels. A fax's are twice as tall as they are wide."""
        self._file.seek(self._frames[index])
        tags, (width, height) = self._file.tag_v2, self._file.size
        across, down = (float(tags.get(tag) or 0) for tag in (Tag.XResolution, Tag.YResolution))
        if tags.get(Tag.Orientation, 1) in (5, 6, 7, 8):
            across, down = down, across
        if 0 < 1.25 * min(across, down) < max(across, down) < 5 * min(across, down):
            width, height = round(width * max(down / across, 1)), round(height * max(across / down, 1))
        check_size((width, height))
        return width, height

    def picture(self, index: int) -> Image.Image:
        size, tags = self.size(index), self._file.tag_v2
        page: Image.Image = self._file
        if page.mode == "I" and tags.get(Tag.SampleFormat, [UNSIGNED])[0] == UNSIGNED:  # read as if signed
            page = Image.fromarray(np.asarray(page).view(np.uint32).astype(np.float32))
        picture = upright_rgb(page, depth=tags.get(Tag.BitsPerSample, [1])[0])
        # Pillow inverts only shallower pictures.
        if (
            self._file.mode.startswith(("I", "F"))
            and tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO
        ):
            picture = ImageOps.invert(picture)
        return picture.resize(size)

    def close(self) -> None:
        self._file.close()
