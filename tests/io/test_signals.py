import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

from lstmext.io.signals import framed, resampled

from builders import normal

RATES = st.sampled_from([8000, 16000, 22050, 44100, 48000, 96000])


def in_blocks(sound, size):
    return (sound[start : start + size] for start in range(0, len(sound), size))


@given(st.integers(1, 3000), st.integers(7, 4000), st.lists(RATES, min_size=2, max_size=2, unique=True))
def test_resampling_in_blocks_is_scipys_of_the_whole(samples, size, rates):
    sound = normal(samples, 2).astype(float)
    got = np.concatenate(list(resampled(in_blocks(sound, size), *rates)))
    np.testing.assert_allclose(got, resample_poly(sound, rates[1], rates[0]), atol=1e-12, strict=True)


@given(st.integers(1, 90), st.integers(1, 100), st.integers(1, 12), st.integers(0, 12))
def test_frames_are_filled_at_both_ends(samples, size, hop, context):
    sound = normal(samples, 2)
    padded = np.pad(sound, ((context, -samples % hop), (0, 0)))
    wanted = [padded[start : start + hop + context].T for start in range(0, samples, hop)]
    got = np.concatenate(list(framed(in_blocks(sound, size), hop + context, hop)))
    np.testing.assert_array_equal(got, np.array(wanted), strict=True)
