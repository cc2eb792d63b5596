"""Photos as people have them, and what is refused."""

import base64
import json
import random
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from bedplate import Engine, RequestError
from bedplate_transformers.images.decoding import decode
from bedplate_transformers.images.options import ImageOptions
from support.seeing import as_file, asking, noise

PHOTO = noise(0)
GREY = np.asarray(PHOTO.convert("L"))


@pytest.fixture(scope="module")
def engine(seeing):
    with Engine(seeing("qwen3_vl"), max_images=2, options={"images.max_bytes": "1MiB"}) as engine:
        yield engine


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return as_file(PHOTO.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def half_clear(mode):
    image = PHOTO.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 24, 40))
    return image.convert(mode)


def half_white(image):
    image = image.convert("RGB")
    image.paste("white", (0, 0, 24, 40))
    return image


@pytest.mark.parametrize(
    ("given", "expected", "error"),
    [
        (turned("PNG"), PHOTO, 0),
        (turned("WEBP", lossless=True), PHOTO, 0),
        (turned("JPEG", quality=100, subsampling=0), PHOTO, 4),
        (as_file(PHOTO.convert("CMYK"), "JPEG", quality=100), PHOTO, 2),
        (as_file(PHOTO.convert("L")), PHOTO.convert("L"), 0),
        (as_file(Image.fromarray(GREY.astype("<u2") * 257)), PHOTO.convert("L"), 0),
        (
            as_file(Image.fromarray((GREY.astype("u2") * 257).astype(">u2")), "TIFF"),
            PHOTO.convert("L"),
            0,
        ),
        (as_file(half_clear("RGBA")), half_white(PHOTO), 0),
        (half_clear("LA"), half_white(PHOTO.convert("L")), 0),
        (as_file(half_clear("RGBA"), "GIF"), half_white(PHOTO), 12),
        (bytearray(as_file(PHOTO, "BMP")), PHOTO, 0),
    ],
    ids=lambda value: "",
)
def test_each_kind_of_file_gives_its_upright_colours(given, expected, error):
    actual = np.asarray(decode(given, ImageOptions()), int)
    np.testing.assert_allclose(actual, np.asarray(expected.convert("RGB")), rtol=0, atol=error)


def png_that_claims(width, height):
    file = as_file(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def by_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        (asking(png_that_claims(9000, 9000)), "9,000 by 9,000 pixels.*images.max_pixels"),
        (asking(png_that_claims(90_000, 90_000)), "pixels"),
        (asking(png_that_claims(1, 70_000)), "a side of over 65,535"),
        (asking(as_file(PHOTO) + bytes(1 << 20)), "images.max_bytes"),
        (asking(b"?", b"?", b"?"), "3 images, but max_images is 2"),
        (asking(PHOTO, as_file(PHOTO)[:-60]), "index 1.*cannot be decoded"),
        (asking(b"%!PS-Adobe-3.0 EPSF-3.0"), "not in one of JPEG"),
        (asking(np.zeros((8, 8, 3))), "is a ndarray"),
        (asking(Image.new("RGB", (900, 2))), "900 by 2 pixels"),
        (
            [{"role": "user", "content": [{"type": "image", "image": __file__}]}],
            "No path is opened",
        ),
        (by_url("http://127.0.0.1:9/cat.png"), "never fetched"),
        (by_url(f"file://{__file__}"), "never fetched"),
        (by_url("data:image/png;base64,A"), "base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_fault(engine, messages, complaint):
    with pytest.raises(RequestError, match=complaint):
        engine.chat(messages)


def test_equal_pixels_have_one_key_however_they_come(engine):
    url = f"data:image/png;base64,{base64.encodebytes(turned('PNG')).decode()}"
    chats = asking(PHOTO), asking(as_file(PHOTO, "TIFF")), by_url(url)
    assert len({engine.chat_prompt(each).images[0].spans[0].key for each in chats}) == 1


def test_a_prompt_cannot_be_cut_through_an_image(engine):
    prompt = engine.chat_prompt(asking(PHOTO, "Why?"))
    del prompt[:20]
    with pytest.raises(RequestError, match="truncate"):
        engine.generate(prompt)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_gives_an_image_or_a_refusal(kind):
    draws, refusals = random.Random(0), 0
    for _ in range(60):
        file = bytearray(as_file(PHOTO, kind))
        for _ in range(3):
            file[draws.randrange(min(len(file), 200))] = draws.randrange(256)
        try:
            assert decode(bytes(file), ImageOptions(max_pixels=10**6)).mode == "RGB"
        except RequestError:
            refusals += 1
    assert refusals


def test_a_processors_template_comes_before_its_tokenizers(seeing, tmp_path):
    folder = shutil.copytree(seeing("idefics3"), tmp_path / "model")
    template, settings = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    for_text = {"chat_template": "{{ messages[0].content }}"}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | for_text))
    with Engine(folder) as engine:
        assert engine.chat_prompt(asking(PHOTO)).count(300) == 80
