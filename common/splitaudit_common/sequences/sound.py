"""A clip's content is its rate, and then its values in one channel. So its WAV and FLAC are copies."""

import io
import math
from pathlib import Path

import numpy as np

from splitaudit_common.errors import UnreadableError
from splitaudit_common.sequences.content import Array, Content

SUFFIXES = (".wav", ".flac")
STARTS = (b"RIFF", b"RF64", b"fLaC")
MOST_VALUES = 1 << 27  # This is over 45 minutes at 48 kHz.


def is_sound(file: bytes) -> bool:
    return file.startswith(STARTS) and file[8:12] != b"WEBP"


def read(file: Path | bytes, name: object) -> Content:
    import soundfile

    try:
        with (
            io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as opened,
            soundfile.SoundFile(opened) as clip,
        ):
            if not 0 < clip.frames * clip.channels <= MOST_VALUES:
                raise UnreadableError(f"the sound {name} is empty, or has over {MOST_VALUES:,} values")
            values, rate = clip.read(dtype="float32", always_2d=True).mean(1), clip.samplerate
    except (OSError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None)
        raise UnreadableError(f"cannot read the sound {name}: {cause}") from error
    if not np.isfinite(values).all():
        raise UnreadableError(f"the sound {name} holds NaN or infinite values")
    return Content("sound", np.concatenate([[rate], values], dtype=np.float32))


def at_rate(content: Array, rate: int) -> Array:
    from scipy.signal import resample_poly

    own_rate, values = round(float(content[0])), content[1:]
    common = math.gcd(own_rate, rate)
    return (
        values if own_rate == rate else np.asarray(resample_poly(values, rate // common, own_rate // common))
    )


def example(number: int) -> Array:
    noise = np.random.RandomState(number).uniform(-0.5, 0.5, 2000 + 700 * number)
    return np.concatenate([[16000], noise], dtype=np.float32)
