"""`lstm-run` on sound."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import soundfile
from onnx_graphs import voice_detector
from scipy.signal import resample_poly

import lstmext
from lstmext.batch import sounds
from lstmext.batch.segments import segments_of
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages

from builders import headed_model, link, lstmext_command, model_of, normal, spec_of, torch_layer, torch_weights

SOUND = normal(1000, 2) / 5
AMP = model_of(replace(spec_of(headed_model(pooled=False).with_scaling(y=(0, 0.2))), sample_rate=16000.0))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sounds, "MOST_SAMPLES_IN_A_BLOCK", 300)
    AMP.save("m.npz")
    soundfile.write("in.wav", SOUND, 16000, "FLOAT")


def through(model, sound):
    return model.predict(np.ascontiguousarray(sound.T))[..., 0].T


@pytest.mark.parametrize(
    ("name", "subtype", "step"),
    [
        ("in.wav", "PCM_16", 2**-15),
        ("in.WAV", "PCM_24", 2**-23),
        ("in.wav", "PCM_32", 2**-30),
        ("in.wav", "FLOAT", 0),
        ("in.flac", "PCM_16", 2**-15),
    ],
)
@pytest.mark.parametrize("channels", [1, 5])
def test_sound_to_sound_keeps_the_format(name, subtype, step, channels):
    soundfile.write(name, normal(1000, channels) / 5, 16000, subtype)
    assert lstmext_command(f"run m.npz {name} -o out{name}").output == ""
    info = soundfile.info(f"out{name}")
    assert (info.subtype, info.samplerate) == (subtype, 16000)
    got, given = (soundfile.read(path, always_2d=True)[0] for path in (f"out{name}", name))
    np.testing.assert_allclose(got, through(AMP, given).astype(float), atol=step, rtol=0, strict=True)


def test_a_sound_is_resampled_to_the_models_rate_and_back():
    soundfile.write("in.wav", SOUND, 44100, "FLOAT")
    lstmext_command("run m.npz in.wav -o o.wav")
    got, rate = soundfile.read("o.wav")
    wanted = resample_poly(through(AMP, resample_poly(SOUND, 160, 441)), 441, 160)[:1000]
    assert rate == 44100
    np.testing.assert_allclose(got, wanted, atol=1e-5, strict=False)
    assert "made for 16000 Hz" in lstmext_command("run m.npz in.wav --rate 44100 -o o.wav", 1).stderr


def test_nothing_is_clipped():
    soundfile.write("in.wav", SOUND, 16000, "PCM_16")
    wanted = through(AMP, soundfile.read("in.wav")[0]) * 100
    assert "written as floats" in lstmext_command("run m.npz in.wav --gain 40 -o o.wav").stderr
    np.testing.assert_allclose(soundfile.read("o.wav")[0], wanted, atol=1e-5)
    advice = re.search(r"--gain \S+\d", lstmext_command("run m.npz in.wav --gain 40 -o o.flac", 1).stderr)[0]
    assert not Path("o.flac").exists()
    lstmext_command(f"run m.npz in.wav {advice} -o o.flac")
    assert 0.98 < abs(soundfile.read("o.flac")[0]).max() < 1


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "aiff", "au", "w64", "rf64", "caf", "flac", "wav"])
def test_each_kind_of_file_is_read_whole_or_refused(suffix):
    soundfile.write(name := f"take.{suffix}", normal(40_000, 2) / 5, 16000)
    lstmext_command(f"run m.npz {name} --mono -o o.npy")
    np.testing.assert_allclose(
        np.load("o.npy"), through(AMP, soundfile.read(name)[0].mean(1, keepdims=True)), atol=1e-6
    )
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    assert re.search("truncated|can't be read", lstmext_command(f"run m.npz {name} -o o.wav", 1).stderr)


def plug_in(knobs):
    weights = {f"rec.{name}": value for name, value in torch_weights(inputs=1 + knobs, hidden=4).items()}
    weights |= {"lin.weight": normal(1, 4) / 9, "lin.bias": normal(1) / 9}
    document = {"model_data": {"skip": 1}, "state_dict": {name: value.tolist() for name, value in weights.items()}}
    Path("amp.json").write_text(json.dumps(document))
    return lstmext.load("amp.json")


def test_a_plug_in_holds_its_knobs_and_starts_settled_at_its_formats_rate():
    soundfile.write("in.wav", SOUND[:, 0], 44100, "FLOAT")
    model, x = plug_in(2), np.tile([0, 0.2, 0.9], (23050, 1))
    x[22050:, 0] = SOUND[:, 0]
    lstmext_command("convert amp.json amp.npz --knobs 0.2,0.9")
    for line in ("amp.json in.wav --knobs 0.2,0.9", "amp.npz in.wav"):
        lstmext_command(f"run {line} -o o.wav --plot o.png")
        np.testing.assert_allclose(soundfile.read("o.wav")[0], model.predict(x)[22050:, 0], atol=1e-6)
    assert model.sample_rate == 44100
    for options in ("", "--frame 3 --hop 1", "--knobs 1"):
        assert "--knobs 0.5,0.5" in lstmext_command(f"run amp.json in.wav {options}", 1).stderr


def test_segments():
    probabilities = np.repeat([0, 0.9, 0.2, 0.9, 0.4, 0, 0.9, 0, 0.4, 0.9], [10, 20, 5, 20, 30, 20, 20, 20, 30, 40])
    found = segments_of(probabilities, 0.5, 10, 10 * len(probabilities), 1000)
    np.testing.assert_allclose(found, [[0.07, 0.88], [1.72, 2.15]])
    model_of(chain_of([torch_layer(inputs=1, hidden=1), stages.Activation("sigmoid")], True)).save("m.npz")
    soundfile.write("in.wav", SOUND, 2000, "FLOAT")
    lstmext_command("run m.npz in.wav --segments 0.1 -o o.csv --plot o.png")
    assert pd.read_csv("o.csv").to_dict("list") == {"channel": [1, 2], "start": [0, 0], "end": [0.5, 0.5]}


def test_silero_needs_no_option_and_has_a_branch_for_8_khz():
    onnx.save(voice_detector(), "vad.onnx")
    Path("in").mkdir()
    for rate in (8000, 16000, 48000):
        soundfile.write(f"in/{rate}.wav", SOUND, rate, "FLOAT")
    lstmext_command("run vad.onnx in -o out/")
    for rate, own in ((8000, "8000 --frame 288 --hop 256"), (16000, "16000 --frame 576 --hop 512"), (48000, 16000)):
        wanted = lstmext_command(f"run vad.onnx in/{rate}.wav --set sr={own} -o -").stdout
        assert (
            Path(f"out/{rate}.csv").read_text() == lstmext_command(f"run vad.onnx in/{rate}.wav -o -").stdout == wanted
        )
    assert "start" in lstmext_command("run vad.onnx --segments in.wav -o -").stdout
    assert "8000 or 16000" in lstmext_command("run vad.onnx in.wav --set sr=48000", 1).stderr


def test_compare_takes_a_sound():
    assert "int16" in lstmext_command("compare m.npz in.wav --seconds 0").stdout


def frames(frame, hop):
    padded = np.pad(SOUND, ((frame - hop, -len(SOUND) % hop), (0, 0)))
    return np.stack([padded[start : start + frame].T for start in range(0, len(SOUND), hop)], axis=1)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_frames_to_a_table_an_array_and_a_picture(bidirectional):
    (model := headed_model(72, pooled=False, bidirectional=bidirectional)).save("m.npz")
    wanted, run = model(frames(72, 64))[0], "run m.npz in.wav --frame 72 --hop 64"
    lstmext_command(f"{run} -o p.csv --plot p.png")
    out = pd.read_csv("p.csv")
    np.testing.assert_array_equal(out[["y0", "y1"]].to_numpy(np.float32), wanted[..., 0].T)
    np.testing.assert_allclose(out.seconds * 16000, [*range(64, 1000, 64), 1000])
    lstmext_command(f"{run} -o p.npy")
    np.testing.assert_array_equal(np.load("p.npy"), wanted, strict=True)
    assert "Write a .csv instead" in lstmext_command(f"{run} -o p.wav", 1).stderr
    assert "--frame needs --hop" in lstmext_command("run m.npz in.wav --frame 72", 1).stderr


def test_frames_that_give_sound():
    (model := headed_model(9, 7, pooled=False)).save("m.npz")
    lstmext_command("run m.npz in.wav --frame 9 --hop 7 -o o.wav")
    np.testing.assert_array_equal(soundfile.read("o.wav")[0], model(frames(9, 7))[0].reshape(2, -1)[:, :1000].T)


def test_a_summary_and_a_convolutions_history_cross_the_blocks():
    causal = stages.Convolution(normal(5, 3, 1), None, stages.Window(3, before=2))
    (model := model_of(chain_of([causal, torch_layer(), stages.Total("mean")], True))).save("m.npz")
    lstmext_command("run m.npz in.wav -o o.csv")
    np.testing.assert_allclose(pd.read_csv("o.csv"), [[1000 / 16000, *model.predict(SOUND.T).ravel()]], atol=1e-6)


@pytest.mark.parametrize(
    ("contents", "options", "words"),
    [
        (b"", "", "the file is empty"),
        (b"not a sound at all", "", "can't be read as sound"),
        (SOUND[:0], "", "no samples"),
        (SOUND * np.nan, "", "gives nan"),
        (SOUND, "--frame 4", "takes 1 features at each step, but a frame has 4 samples"),
        (SOUND, "--hop 4", "would skip samples"),
        (SOUND, "--window 4", "--window does not go with a sound"),
        (SOUND, "--rate 1000000007", "past the limit"),
    ],
    ids=range(8),
)
def test_refusals(contents, options, words):
    Path("in.wav").write_bytes(contents) if isinstance(contents, bytes) else soundfile.write(
        "in.wav", contents, 16000, "FLOAT"
    )
    assert words in lstmext_command(f"run m.npz in.wav -o o.wav {options}", 1).stderr
    assert not Path("o.wav").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk():
    link("o.wav", "/dev/full")
    assert "o.wav: it can't be written" in lstmext_command("run m.npz in.wav -o o.wav", 1).stderr


def test_a_folder_of_sounds():
    soundfile.write("other.flac", SOUND[:50], 16000)
    assert lstmext_command("run m.npz . -o out/").output == "2 written, 0 skipped, 0 failed\n"
    np.testing.assert_array_equal(soundfile.read("out/in.wav")[0], through(AMP, SOUND))
    assert soundfile.info("out/other.flac").frames == 50
    report = lstmext.run_files(headed_model(10), ["in.wav", "other.flac"], "tables", frame=10, hop=10)
    assert [path.name for path in report.written] == ["in.csv", "other.csv"]


def test_a_job_leaves_a_table_that_lies_among_its_sounds():
    headed_model().save("m.npz")
    Path("in").mkdir()
    Path("in.wav").rename("in/a.wav")
    Path("in/a.csv").write_text("labels")
    assert "would replace a file among the inputs" in lstmext_command("run m.npz in --rate 8000 -o in/", 1).stderr
    assert Path("in/a.csv").read_text() == "labels"
