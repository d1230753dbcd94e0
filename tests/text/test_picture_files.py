"""Picture files as people have them, and their way into a prompt."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from strata.errors import RequestError
from strata.kernels import abi
from strata.text import picture_files
from strata.text.messages import ChatRequest
from strata.text.picture_parts import PictureReader
from strata.text.pictures import grid_for
from strata.text.preparer import Preparer
from support import vision
from support.vision import data_url, noise, saved, showing

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def seen(source):
    reader = PictureReader(300)
    return reader.pixels(reader.picture(source, 1)).astype(int)


def two_colours(mode, left, right):
    """Returns a picture that needs no resizing."""
    image = Image.new(mode, (512, 128), right)
    image.paste(Image.new(mode, (256, 128), left))
    return image


def palette_with_a_clear_colour():
    image = two_colours("P", 0, 1)
    image.putpalette([*RED, 0, 0, 255])
    return image


@pytest.mark.parametrize(
    "image, format, options, left, right",
    [
        *[
            (two_colours("RGB", RED, GREY), kind, {}, RED, GREY)
            for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
        ],
        *[(two_colours("RGBA", RED, (0, 0, 255, 0)), kind, {}, RED, WHITE) for kind in ("PNG", "WEBP", "TIFF")],
        *[(palette_with_a_clear_colour(), kind, {"transparency": 1}, RED, WHITE) for kind in ("PNG", "GIF")],
        (two_colours("RGB", RED, GREY), "PNG", {"transparency": GREY}, RED, WHITE),
        (two_colours("LA", (0, 127), (0, 0)), "PNG", {}, GREY, WHITE),
        (two_colours("L", 128, 255), "JPEG", {}, GREY, WHITE),
        (two_colours("1", 0, 255), "TIFF", {}, (0, 0, 0), WHITE),
        *[(two_colours("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), kind, {}, RED, WHITE) for kind in ("JPEG", "TIFF")],
        *[(two_colours("I;16", 0x8080, 0xFFFF), kind, {}, GREY, WHITE) for kind in ("PNG", "TIFF")],
        (two_colours("I;16", 0x8080, 5), "PNG", {"transparency": 5}, GREY, WHITE),
        (two_colours("F", 0.5, 1.0), "TIFF", {}, GREY, WHITE),
        (two_colours("RGB", RED, GREY), "GIF", {"append_images": [Image.new("RGB", (512, 128))]}, RED, GREY),
    ],
)
def test_a_file_is_seen_as_a_viewer_shows_it_on_white(image, format, options, left, right):
    file = saved(image, format, **options)
    for source in (file, Image.open(io.BytesIO(file))):
        pixels = seen(source)
        assert pixels.shape == (128, 512, 3)
        np.testing.assert_allclose([pixels[64, 128], pixels[64, 384]], [left, right], atol=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_set_upright(format, orientation):
    image = two_colours("RGB", RED, GREY)
    image.paste(WHITE, (0, 0, 512, 64))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    upright = np.asarray(ImageOps.exif_transpose(image))
    pixels = seen(saved(image, format, exif=image.getexif()))
    assert pixels.shape == upright.shape
    assert np.abs(pixels - upright).mean() < 3


@pytest.mark.parametrize(
    "height, width, most, grid",
    [
        (480, 640, 300, (15, 20)),
        (3000, 4000, 1024, (27, 36)),
        (1080, 1920, 1024, (24, 42)),
        (1, 1, 300, (8, 8)),
        (37, 90, 64, (6, 10)),
        (5, 100_000, 300, (1, 300)),
        (100_000, 40, 64, (64, 1)),
    ],
)
def test_a_picture_never_has_more_tokens_than_allowed(height, width, most, grid):
    assert grid_for(height, width, most) == grid


def test_a_jpeg_beyond_the_limit_of_other_formats_is_decoded_smaller(monkeypatch):
    monkeypatch.setattr(picture_files, "MAX_PIXELS", 512 * 128 - 1)
    image = two_colours("RGB", RED, GREY)
    np.testing.assert_allclose(seen(saved(image, "JPEG"))[64, [128, 384]], [RED, GREY], atol=3)
    with pytest.raises(RequestError, match="512 x 128 pixels"):
        seen(saved(image))


@pytest.fixture(scope="module")
def preparer(tmp_path_factory):
    return Preparer(vision.write_seeing_model(tmp_path_factory.mktemp("seeing")), 1 << 17, 300)


def prepared(preparer, *messages, **options):
    return preparer.chat(ChatRequest(messages=messages, **options))


def text_of(preparer, *messages, **options):
    """Returns the prompt, with a # for each picture of 64 tokens."""
    text = preparer.tokenizer.decode(prepared(preparer, *messages, **options).tokens)
    return text.replace("<|vision_start|>" + "<|image_pad|>" * 64 + "<|vision_end|>", "#")


def test_only_texts_have_a_newline_between_them(preparer):
    message = showing("a", "b\n", noise(1), noise(2), "c", "d")
    assert "user\na\nb\n##c\nd<|im_end|>" in text_of(preparer, message)
    assert "Picture 1: #Picture 2: #c" in text_of(preparer, message, chat_template_kwargs={"add_vision_id": True})


def test_a_quoted_placeholder_stays_text(preparer):
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    result = prepared(preparer, showing(placeholder, "<|image_pad", noise(1), "|>" + placeholder))
    (picture,) = result.pictures
    pads = np.flatnonzero(np.array(result.tokens) == preparer.tokenizer.special["<|image_pad|>"])
    assert pads.tolist() == list(range(picture.first, picture.end))
    assert preparer.tokenizer.decode(result.tokens).count(placeholder) == 2


def test_pictures_follow_their_tool_results_into_the_order_of_the_calls(preparer):
    calls = [{"id": name, "function": {"name": "look", "arguments": {}}} for name in "ab"]
    results = [showing(noise(seed), role="tool") | {"tool_call_id": name} for seed, name in ((1, "b"), (2, "a"))]
    result = prepared(preparer, showing("Look"), {"role": "assistant", "tool_calls": calls}, *results)
    assert [picture.file for picture in result.pictures] == [noise(2), noise(1)]


def test_base64_may_have_line_breaks_and_lack_its_padding(preparer):
    url = data_url(noise(1) + b"x" * (1 - len(noise(1)) % 3 + 3))
    assert url.endswith("==")
    loose = f"{url[:90]}\r\n{url[90:-2]}".replace("+", "-")
    clean, as_typed = (
        prepared(preparer, {"content": [{"type": "image", "image": u}], "role": "user"}) for u in (url, loose)
    )
    assert clean.pictures[0].file == as_typed.pictures[0].file


def png_header(width, height):
    """Returns a PNG that claims this size, and has the data of a single pixel."""
    file = saved(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_the_limits_are_checked_and_tokens_are_counted_without_decoding(preparer, monkeypatch):
    small = saved(Image.new("RGB", (1, 1)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    without = preparer.count(ChatRequest(messages=[showing("Hi")]))
    assert preparer.count(ChatRequest(messages=[showing("Hi", png_header(8000, 6000))])) == without + 300 + 2
    with pytest.raises(RequestError, match="Picture 2 of the request has 60,000 x 60,000 pixels"):
        prepared(preparer, showing(small, png_header(60000, 60000)))
    assert len(prepared(preparer, showing(*[small] * abi.MAX_PICTURES)).pictures) == abi.MAX_PICTURES
    with pytest.raises(RequestError, match="at most 1,024 pictures"):
        prepared(preparer, showing(*[small] * (abi.MAX_PICTURES + 1)))


def test_a_picture_is_proven_once(preparer):
    (picture,) = prepared(preparer, showing(noise(77))).pictures
    assert not picture.is_proven
    preparer.prove_picture(picture)
    (again,) = prepared(preparer, showing("Again", noise(77))).pictures
    assert again.is_proven
    assert (again.digest, again.grid) == (picture.digest, picture.grid)
