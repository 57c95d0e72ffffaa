import io
import os

import numpy as np
import pytest
from PIL import Image, features

from splitaudit_common.config import Credentials, DataConfig, ModelConfig, NodeConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.pictures.decoding import open_image
from splitaudit_edge import index
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.dataset import EdgeDataset, new_exclusion
from splitaudit_edge.exclusions import write_exclusions
from splitaudit_edge.index import hash_of
from splitaudit_edge.job_data import JobData
from splitaudit_edge.outline import outline
from splitaudit_edge.preprocessing import fit

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOUR = np.random.RandomState(0).randint(256, size=(16, 16, 3), dtype=np.uint8)


def decoded(image, kind="tiff", channels=1, save=(), **settings):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(content := io.BytesIO(), kind, **dict(save))
    return fit(
        open_image(content.getvalue(), "x"), Preprocessing(shape=(channels, 16, 16), **settings)
    ).squeeze()


@pytest.mark.parametrize(
    ("values", "kind", "settings"),
    [
        (GREY.astype("f4") / 255, "tiff", {}),
        (GREY.astype("f4"), "tiff", {}),
        (GREY.astype("i4"), "tiff", {}),
        (GREY.astype("i4") * 257, "tiff", {}),
        (GREY.astype("u2") * 257, "png", {}),
        ((GREY.astype("u2") * 257).astype(">u2"), "tiff", {}),
        (GREY.astype("u2") * 16, "png", {"pixel_range": (0, 4080)}),
        (GREY.astype("f4") / 127.5 - 1, "tiff", {"pixel_range": (-1, 1)}),
    ],
)
def test_deep_images_keep_their_shades(values, kind, settings):
    assert np.array_equal(decoded(values, kind, **settings), GREY)


@pytest.mark.parametrize(
    "values", [GREY.astype("f4") / 250, GREY.astype("f4") - 9, GREY.astype("f4") * 9, GREY.astype("i4") << 20]
)
def test_a_range_that_cannot_be_told_is_asked_for(values):
    with pytest.raises(InputError, match=r"has values from .* --pixel-range"):
        decoded(values)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", sorted({*Image.MODES} - {"F", "I", "I;16", "I;16B", "I;16L", "I;16N"}))
def test_every_other_mode_is_as_pillow_converts_it(mode, channels):
    image = (
        Image.fromarray(COLOUR).convert({"La": "LA", "RGBa": "RGBA", "PA": "P"}.get(mode, mode)).convert(mode)
    )
    expected = image.convert({"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, mode))
    expected = expected.convert("RGB" if channels == 3 else "L")
    assert np.array_equal(fit(image, Preprocessing(shape=(channels, 16, 16))).squeeze(), expected)


def in_a_palette():
    image = Image.fromarray(GREY).convert("P")
    image.putpalette(bytes(768))
    image.info["transparency"] = GREY.tobytes()
    return image


@pytest.mark.parametrize("ink", [np.dstack([0 * COLOUR, GREY]), np.dstack([0 * GREY, GREY]), in_a_palette()])
def test_a_picture_in_the_alpha_channel_needs_a_choice(ink):
    with pytest.raises(InputError, match=r"image x is drawn in its alpha channel.*--alpha white"):
        decoded(ink, "png")
    assert np.array_equal(decoded(ink, "png", alpha="only"), GREY)
    assert np.array_equal(decoded(ink, "png", alpha="white"), 255 - GREY)


def test_alpha_over_a_picture_is_dropped_as_torchvision_drops_it():
    assert np.array_equal(decoded(np.dstack([COLOUR, GREY]), "png", 3), COLOUR)


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return {"exif": exif}


def test_exif_rotation_is_applied_only_when_asked_for():
    assert np.array_equal(decoded(GREY, "png", save=turned()), GREY)
    assert np.array_equal(decoded(GREY, "png", save=turned(), exif=True), np.rot90(GREY, -1))


def edge_of(root, images, suffix, **save):
    for number, image in enumerate(images):
        for split in ("train", "test"):
            (folder := root / "data" / split / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.{suffix}", **save)
    model = ModelConfig(
        source="x", cut="x", classes=("a", "b"), preprocessing=Preprocessing(shape=(1, 16, 16))
    )
    tls, data = Credentials(ca="x", certificate="x", key="x"), DataConfig(source="data", strict=True)
    config = NodeConfig(
        format=1, name="e", role="edge", server="s:1", store=root, tls=tls, model=model, data=data
    )
    edge = EdgeDataset(config, open_source(data, root))
    list(edge.decode())
    return edge


@pytest.mark.parametrize(
    ("image", "suffix", "save", "warning"),
    [
        (GREY, "jpg", turned(), "4 images have an EXIF rotation"),
        (np.dstack([COLOUR, GREY]), "png", {}, "4 images are partly transparent"),
        (GREY, "tiff", {"save_all": True, "append_images": [Image.fromarray(GREY)]}, "4 images have several"),
        (GREY.astype("u2") * 16, "png", {}, "4 images have 16 bits"),
    ],
)
def test_what_may_be_misread_is_counted(tmp_path, image, suffix, save, warning):
    [said] = JobData(edge_of(tmp_path, [image] * 2, suffix, **save), ()).summary(np.zeros(2, bool)).warnings
    assert said.startswith(warning)


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_avif(tmp_path):
    edge = edge_of(tmp_path, [GREY] * 2, "avif", quality=100)
    assert np.abs(edge.held[0].read(np.arange(2)).squeeze().astype(int) - GREY).max() <= 1


def test_a_dark_image_is_not_brightened_and_a_black_data_set_is_refused(tmp_path):
    with pytest.raises(InputError, match="up to 255, and some up to 65535"):
        edge_of(tmp_path / "mixed", [GREY.astype("i4"), GREY.astype("i4") * 257], "tiff")
    edge_of(tmp_path, [GREY.astype("u2")] * 2, "png")
    with pytest.raises(InputError, match="all would be nearly black"):
        outline(open_source(DataConfig(source="data"), tmp_path))


def test_a_record_that_was_erased_while_it_was_misread_stays_erased(tmp_path):
    images = [(each / 255).astype("f4") for each in (GREY, GREY[::-1])]
    clipped = hash_of(images[0].astype("u1")).hex()
    erased = new_exclusion(Forget.of_records(["train/a/0.tiff"])).replacing(contents=(clipped,), purged=True)
    write_exclusions({"r": erased}, tmp_path / "exclusions.json")
    edge = edge_of(tmp_path, images, "tiff")
    assert (
        edge.held[0].paths() == ["train/b/1.tiff"] and edge.cached(edge.covered_by(edge.exclusions["r"])) == 0
    )


def hashes_by_path(edge):
    return dict(zip(edge.held[0].paths(), edge.held[0].hashes.tolist(), strict=True))


def test_files_of_one_size_and_date_that_swap_names_are_decoded_again(tmp_path):
    edge_of(tmp_path, [GREY, GREY, 255 - GREY], "bmp")
    first, second = (tmp_path / "data" / "train" / "a" / f"{number}.bmp" for number in (0, 2))
    for file in (first, second):
        os.utime(file, (0, 0))
    before = hashes_by_path(edge_of(tmp_path, [], "bmp"))
    for old, new in ((first, tmp_path / "spare"), (second, first), (tmp_path / "spare", second)):
        old.rename(new)
    assert hashes_by_path(edge_of(tmp_path, [], "bmp"))["train/a/0.bmp"] == before["train/a/2.bmp"]


def test_erased_pixels_are_not_written_by_a_decoding_that_fails(tmp_path, monkeypatch):
    erased = new_exclusion(Forget.of_records(["x"])).replacing(contents=(hash_of(GREY).hex(),), purged=True)
    write_exclusions({"r": erased}, tmp_path / "exclusions.json")
    monkeypatch.setattr(index, "check_one_scale", lambda _: 1 / 0)
    monkeypatch.setattr(index.RecordIndex, "tidy", lambda _: None)  # After a power cut, nothing tidies up.
    with pytest.raises(ZeroDivisionError):
        edge_of(tmp_path, [GREY, 255 - GREY], "png")
    [cached] = (file.read_bytes() for file in tmp_path.glob("cache/*/*.bin"))
    assert GREY.tobytes() not in cached and (255 - GREY).tobytes() in cached
