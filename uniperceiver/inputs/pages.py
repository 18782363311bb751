"""The pages of a TIFF or a PDF."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from uniperceiver.errors import InputError, import_extra
from uniperceiver.inputs.media_files import File, in_memory, is_file, name_of, open_media

if TYPE_CHECKING:
    from uniperceiver.inputs.images import ImageInput

MAX_PAGES = 2000
"""Longer files are refused, before any page is decoded."""
PDF_SIDE, PDF_DPI = 2048, 300
"""A PDF's page is drawn with this many pixels on its long side, or at this resolution if that gives fewer."""

_PDFIUM = threading.Lock()  # No two threads may be inside PDFium, even for different files.
if hasattr(os, "register_at_fork"):  # Nor may a loader process be forked from the middle of a call.
    os.register_at_fork(before=_PDFIUM.acquire, after_in_parent=_PDFIUM.release, after_in_child=_PDFIUM.release)


@dataclass(frozen=True)
class Page:
    """One page of a file that has several, counted from 1. `load_image` decodes it."""

    source: File
    number: int

    def __str__(self) -> str:
        return f"{name_of(self.source)}, page {self.number}"


def pages_of(source: "ImageInput") -> "list[ImageInput]":
    """A `Page` for each page of a TIFF or a PDF that has several, and `[source]` for anything else.

    It raises nothing: what is wrong with a file is said when it is loaded. An open file is replaced by its bytes, so
    that threads and processes can share it.
    """
    if not is_file(source):
        return [source]
    count = 1
    with suppress(Exception):
        source = in_memory(source)
        with open_media(source) as file:
            try:
                count = len(_tiff_frames(Image.open(file, formats=["TIFF"]), source))
            except UnidentifiedImageError:
                with _open_pdf(file, source) as document:
                    count = len(document)
    return [source] if count == 1 else [Page(source, number) for number in range(1, count + 1)]


def open_page(file: BinaryIO, source: File, number: int | None, formats: tuple[str, ...]) -> Image.Image:
    """Page `number` of the open `source`, or with None its only page. Only a PDF's is decoded already."""
    try:
        image = Image.open(file, formats=formats)
    except UnidentifiedImageError:
        with _open_pdf(file, source) as document:
            page = document[_index(source, number, len(document))]
            scale = min(PDF_DPI / 72, (PDF_SIDE - 0.5) / max(page.get_size()))  # Sides are rounded up.
            with closing(page.render(scale)) as bitmap:
                return bitmap.to_pil()
    frames = _tiff_frames(image, source) if image.format == "TIFF" else [image.tell()]
    image.seek(frames[_index(source, number, len(frames))])
    return image


def _index(source: File, number: int | None, count: int) -> int:
    if number is None and count > 1:
        raise InputError(f"{name_of(source)} has {count} pages, where one picture is needed: give one of them.")
    if number is not None and not 1 <= number <= count:
        raise InputError(f"{name_of(source)} has no page {number}: its pages are 1 to {count}.")
    return (number or 1) - 1


def _too_long(source: File) -> InputError:
    return InputError(f"{name_of(source)} has more than {MAX_PAGES:,} pages: split it into shorter files.")


def _tiff_frames(image: Any, source: File) -> list[int]:
    """The frames that are pages. Only their tags are read, as Pillow cannot seek to every kind of mask."""
    tags, frames, seen = copy.copy(image.tag_v2), [], set[int]()
    while True:
        reduced_or_mask = tags.get(ExifTags.Base.NewSubfileType, 0) & 0b101 or tags.get(ExifTags.Base.SubfileType) == 2
        if not reduced_or_mask:
            frames.append(len(seen))
        seen.add(tags.offset)
        if len(frames) > MAX_PAGES or len(seen) > 10 * MAX_PAGES:
            raise _too_long(source)
        if not tags.next or tags.next in seen:
            return frames or [0]
        image.fp.seek(tags.next)
        tags.load(image.fp)


@contextmanager
def _open_pdf(file: BinaryIO, source: File) -> Iterator[Any]:
    file.seek(0)
    if b"%PDF-" not in file.read(1024):  # Asked first, so that other files do not call for the extra.
        raise UnidentifiedImageError
    pdfium = import_extra("pypdfium2", "pdf", f"Reading {name_of(source)}")
    with _PDFIUM:
        try:
            document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise InputError(f"{name_of(source)} is encrypted: save a copy without a password.") from error
            raise
        with closing(document):
            document.init_forms()  # Or what was typed into a form is not drawn.
            if len(document) > MAX_PAGES:
                raise _too_long(source)
            yield document
