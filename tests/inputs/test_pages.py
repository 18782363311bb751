import io
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from uniperceiver.errors import InputError
from uniperceiver.inputs import pages
from uniperceiver.inputs.images import load_image
from uniperceiver.inputs.media_files import find_media, is_video
from uniperceiver.inputs.pages import Page, pages_of

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def write(path, colours=COLOURS, size=(40, 30), **options):
    first, *rest = (Image.new("RGB", size, colour) for colour in colours)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def colours_of(source):
    return [tuple(255 * (value > 127) for value in load_image(page).getpixel((9, 9))) for page in pages_of(source)]


def pdf(page=b"", catalog=b"", extra=b"", trailer=b""):
    """One page of 200 x 100 points. PDFium rebuilds the table of objects that this leaves out."""
    return (
        b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R" + catalog + b">>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]" + page + b">>endobj\n"
        b"4 0 obj<<" + extra + b">>endobj\ntrailer<</Root 1 0 R" + trailer + b">>\n%%EOF"
    )


@pytest.mark.parametrize("name", ["a.tiff", "a.pdf"])
def test_every_page_is_read_from_a_path_bytes_or_an_open_file(tmp_path, name):
    path = write(tmp_path / name)
    assert list(find_media([tmp_path])) == [path] and pages_of(path) == [Page(path, number) for number in (1, 2, 3)]
    assert colours_of(path) == colours_of(path.read_bytes()) == COLOURS
    with open(path, "rb") as file:
        second = pickle.loads(pickle.dumps(pages_of(file)[1]))
    assert str(second) == f"{path}, page 2" and load_image(second) == load_image(Page(path, 2))
    with pytest.raises(InputError, match=f"{name} has 3 pages"):
        load_image(path)
    with pytest.raises(InputError, match=f"{name} has no page 0"):
        load_image(Page(path, 0))


@pytest.mark.parametrize("name", ["a.gif", "a.mpo", "a.webp", "a.png", "a.avif"])
def test_further_frames_are_not_pages(tmp_path, name):
    path = write(tmp_path / name)
    assert pages_of(path) == [path] and colours_of(path.read_bytes()) == COLOURS[:1]
    assert not is_video(path.read_bytes())


def test_a_tiffs_reduced_copies_are_not_pages(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for colour, kind in zip(["white", *COLOURS], (1, 2, 1, 2), strict=True):
            Image.new("RGB", (20, 20), colour).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert colours_of(tmp_path / "a.tif") == COLOURS[::2]


def test_a_fax_gets_square_pixels(tmp_path):
    Image.new("1", (100, 70)).save(tmp_path / "a.tif", dpi=(204, 98), compression="group3")
    assert load_image(tmp_path / "a.tif").size == (100, 140)


def test_what_has_no_pages_is_left_as_it_is(tmp_path):
    for source in (tmp_path / "missing.pdf", b"%PDF-", Image.new("L", (2, 2)), np.zeros((2, 2)), Page("a.pdf", 2)):
        (only,) = pages_of(source)
        assert only is source


def test_open_files(tmp_path):
    path = write(tmp_path / "a.png", COLOURS[:1])
    with open(path, "rb") as file, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(colours_of, [file] * 8)) == [COLOURS[:1]] * 8
    with open(path) as text:
        for wrong in (file, text):
            with pytest.raises(InputError, match='a.png is closed, or open as text.*"rb"'):
                load_image(wrong)
    reading, writing = os.pipe()
    os.write(writing, path.read_bytes())
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert colours_of(pipe) == COLOURS[:1]
    with pytest.raises(InputError, match="is empty"):
        load_image(io.BytesIO())


def test_a_pdf_is_drawn_upright_at_a_bounded_size_from_any_thread(tmp_path):
    assert load_image(pdf(b"/Rotate 90")).size == (417, 834)
    path = write(tmp_path / "a.pdf", size=(595, 842))
    with ThreadPoolExecutor(4) as pool:
        assert {image.size for image in pool.map(load_image, pages_of(path) * 3)} == {(1447, 2048)}


def test_what_was_typed_into_a_form_is_drawn():
    field = b"/Type/Annot/Subtype/Widget/FT/Tx/T(total)/Rect[10 10 190 90]/F 4/DA(/Helv 40 Tf 0 g)/V(%s)"
    form = b"/AcroForm<</Fields[4 0 R]/NeedAppearances true>>"
    empty, filled = (np.asarray(load_image(pdf(b"/Annots[4 0 R]", form, field % text))) for text in (b"", b"203.70"))
    assert (empty < 50).sum() == 0 and (filled < 50).sum() > 1000


def test_pdfs_that_cannot_be_read_say_why(tmp_path, monkeypatch):
    keys = b"/Filter/Standard/V 1/R 2/P -4/O(" + b"o" * 32 + b")/U(" + b"u" * 32 + b")"
    (tmp_path / "locked.pdf").write_bytes(pdf(extra=keys, trailer=b"/Encrypt 4 0 R/ID[(a)(a)]"))
    with pytest.raises(InputError, match="locked.pdf is encrypted"):
        colours_of(tmp_path / "locked.pdf")
    (tmp_path / "cut.pdf").write_bytes(pdf()[:60])
    with pytest.raises(InputError, match="cut.pdf is damaged or cut off"):
        colours_of(tmp_path / "cut.pdf")
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InputError, match="needs pypdfium2, from the `pdf` extra"):
        colours_of(pdf())


@pytest.mark.parametrize("name", ["a.tiff", "a.pdf"])
def test_too_many_pages_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pages, "MAX_PAGES", 2)
    with pytest.raises(InputError, match=f"{name} has more than 2 pages"):
        colours_of(write(tmp_path / name))
