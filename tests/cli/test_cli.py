import errno
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import lstmext

from builders import as_on_posix, lstmext_command, normal, on_posix, program_of, random_call, torch_model, torch_weights

X = normal(6, 3, 5)
MODEL = torch_model()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("w.npz", batch_first=False, **torch_weights())
    np.save("x.npy", X)
    return tmp_path


def test_summary_writes_nothing(folder):
    result = lstmext_command("run w.npz x.npy")
    assert "x (6, 3, 5) -> y (6, 3, 7), h (1, 3, 7), c (1, 3, 7)" in result.stdout
    assert " ms on " in result.stdout and f"{MODEL(X)[0][0, 0, 0]:.3f}"[:-1] in result.stdout
    assert sorted(path.name for path in folder.iterdir()) == ["w.npz", "x.npy"]


def test_a_chosen_or_recorded_layout_needs_no_note():
    lstmext.load("w.npz", batch_first=True).save("bundle.npz")
    for model in ("w.npz --batch-first", "bundle.npz"):
        assert lstmext_command(f"run {model} x.npy -o y.npy").output == ""
        np.testing.assert_array_equal(np.load("y.npy"), MODEL(X, batch_first=True)[0])


def test_npz_input_and_separate_files_agree():
    x, (h0, c0), lengths = random_call(MODEL, 6, 3, ragged=True)
    np.savez_compressed("all.npz", x=x, h0=h0, c0=c0, lengths=lengths)
    np.save("x.npy", x)
    np.savez("state.npz", h0=h0, c0=c0)
    np.save("lengths.npy", lengths)
    y, (h, c) = MODEL(x, (h0, c0), lengths=lengths)
    for inputs in ("all.npz", "x.npy --state state.npz --lengths lengths.npy"):
        lstmext_command(f"run w.npz {inputs} -o r.npz")
        np.testing.assert_equal(dict(np.load("r.npz")), {"y": y, "h": h, "c": c})


@pytest.mark.parametrize("arrays", [{"arr_0": [1, 6, 3]}, {"labels": [0, 0, 0], "lengths": [1, 6, 3]}])
def test_lengths_in_an_npz(arrays):
    np.savez("l.npz", **arrays)
    lstmext_command("run w.npz x.npy --lengths l.npz -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), MODEL(X, lengths=[1, 6, 3])[0])


def with_a_bad_stream(line, number, fault):
    def spoil():
        if fault == "closed":
            os.close(number)
        elif fault == "unwritable":
            os.dup2(os.open(os.devnull, os.O_RDONLY), number)
        else:
            ends = os.pipe()  # both close when the command starts
            os.dup2(ends[number > 0], number)

    command = [Path(sys.executable).with_name("lstmext"), *line.split()]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(command, capture_output=True, preexec_fn=spoil, env=environment)


@on_posix
@pytest.mark.parametrize(
    ("line", "number", "fault", "status", "message"),
    [
        ("run w.npz -", 0, "closed", 1, b"Error: standard input: it is closed\n"),
        ("run w.npz -", 0, "broken", 1, b"Error: standard input: the file is empty\n"),
        ("run w.npz x.npy -o -", 1, "closed", 1, b"Error: standard output is closed\n"),
        ("run w.npz x.npy -o -", 1, "broken", 1, b""),
        ("run w.npz x.npy -o -", 1, "unwritable", 1, b"Error: [Errno 9] Bad file descriptor\n"),
        ("--help", 1, "unwritable", 1, b"Error: [Errno 9] Bad file descriptor\n"),
        ("inspect w.npz", 1, "closed", 0, b""),
        ("inspect w.npz", 1, "broken", 1, b""),
        ("run w.npz x.npy -o out/", 2, "closed", 0, b"1 written, 0 skipped, 0 failed\n"),
        ("run w.npz x.npy -o out/", 2, "broken", 0, b"1 written, 0 skipped, 0 failed\n"),
        ("run w.npz absent.npy -o -", 2, "closed", 1, b""),
        ("run w.npz", 2, "broken", 2, b""),
    ],
)
def test_a_bad_standard_stream(line, number, fault, status, message):
    done = with_a_bad_stream(line, number, fault)
    assert (done.returncode, done.stdout + done.stderr) == (status, message)


def test_a_result_is_a_state_and_is_not_replaced_while_it_is_one():
    lstmext_command("run w.npz x.npy -o r.npz")
    assert "would replace r.npz" in lstmext_command("run w.npz x.npy --state r.npz -o r.npz", 1).stderr
    lstmext_command("run w.npz x.npy --state r.npz -o next.npz")
    np.testing.assert_array_equal(np.load("next.npz")["y"], MODEL(X, MODEL.final_state(X))[0])


def test_pipes_through_the_installed_command():
    command = [Path(sys.executable).with_name("lstm-run"), "w.npz", "-", "-o", "-"]
    done = subprocess.run(command, input=Path("x.npy").read_bytes(), capture_output=True, check=True)
    np.testing.assert_array_equal(np.load(io.BytesIO(done.stdout)), MODEL(X)[0])


def test_a_reader_that_stops_early_ends_the_command_quietly():
    np.save("long.npy", normal(100_000, 5))
    command = [Path(sys.executable).with_name("lstm-run"), "w.npz", "long.npy", "-o", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_a_failure_without_a_files_name_is_still_reported(monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EINVAL, "The network name is gone")

    monkeypatch.setattr("lstmext.cli.run.refuse_to_replace", fail)
    assert "The network name is gone" in lstmext_command("run w.npz x.npy -o y.npy", 1).stderr


def test_every_byte_passes_through_the_pipes():
    """In text mode, Windows would stop at 0x1A and change line ends."""
    x = np.frombuffer(b"\x1a\r\n?\n\n\r?" * 500, np.float32).reshape(-1, 5)
    np.save("bytes.npy", x)
    command = [Path(sys.executable).with_name("lstm-run"), "w.npz", "-", "-o", "-"]
    done = subprocess.run(command, input=Path("bytes.npy").read_bytes(), capture_output=True, check=True)
    np.testing.assert_array_equal(np.load(io.BytesIO(done.stdout)), MODEL(x)[0])


def test_brackets_and_variables_in_a_name_are_only_letters():
    for name, steps in {"take[1].npy": 3, "take1.npy": 7, "$PATH~.npy": 4, "y1.npy": 9}.items():
        np.save(name, normal(steps, 5))
    for name, steps in {"take[1].npy": 3, "$PATH~.npy": 4}.items():
        subprocess.run([Path(sys.executable).with_name("lstm-run"), "w.npz", name, "-o", "y[1].npy"], check=True)
        assert (len(np.load("y[1].npy")), len(np.load("y1.npy"))) == (steps, 9)


def test_wildcards_are_expanded_where_the_shell_does_not():
    Path("in[1]").mkdir()
    for name in "ab":
        np.save(f"in[1]/{name}.npy", normal(3, 5))
    if os.name == "nt":
        assert lstmext_command("run w.npz in[1]/*.npy -o out").stdout.startswith("2 written")
        assert "no file matches" in lstmext_command("run w.npz in[1]/*.npz -o out", 1).stderr
    else:
        assert "No such file" in lstmext_command("run w.npz in[1]/*.npy", 1).stderr


def test_paths_and_text_in_any_script(tmp_path):
    (folder := tmp_path / "モデル ж").mkdir()
    shutil.copy(Path(__file__).parents[1] / "data/cases/keras2_hard_sigmoid/model.h5", folder / "模型.h5")
    torch_model(inputs=1, hidden=1).with_options(rate=8000).save(folder / "音.npz")
    (folder / "表.csv").write_text("Нагрузка\n1\n2\n", "utf-8")
    soundfile.write(folder / "音.wav", normal(100) / 9, 8000)

    def printed(line):
        command = [Path(sys.executable).with_name("lstmext"), *line.split()]
        return subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL).decode()

    printed("convert 模型.h5 模型.npz")
    assert "Нагрузка" in printed("run 音.npz 表.csv --target Нагрузка -o -")
    assert "2 written" in printed("run 音.npz 表.csv 音.wav -o 結果/")
    assert len(soundfile.read(folder / "結果/音.wav")[0]) == 100 and lstmext.load(folder / "模型.npz").inputs


def test_simd_does_not_import_scipy():
    script = "import sys; sys.modules['scipy'] = None; from lstmext.cli.run import run; run()"
    subprocess.run([sys.executable, "-c", script, "w.npz", "x.npy", "-o", "y.npy", "--backend", "simd"], check=True)
    np.testing.assert_allclose(np.load("y.npy"), MODEL(X)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run absent.npz x.npy", 1, "absent.npz: No such file"),
        ("run w.npz absent.npy", 1, "absent.npy: No such file"),
        ("run w.npz cut.npy", 1, "cut.npy: the file is truncated"),
        ("run w.npz -", 1, "standard input: "),
        ("run w.npz narrow.npy", 1, "has 4 features, but this model takes 5"),
        ("run x.npy w.npz", 1, "a model is an .npz of named weights"),
        ("run w.npz typo.npz", 1, "typo.npz: it holds x, length, but"),
        ("run w.npz half.npz", 1, "a state is h and c"),
        ("run w.npz x.npy --state x.npy", 1, "x.npy: it is a .npy, with one array of shape (6, 3, 5), but a state is"),
        ("run w.npz x.npy --state cut.npy", 1, "cut.npy: the file is truncated"),
        ("run w.npz x.npy --lengths half.npz", 1, "half.npz: it holds x, h0, but needs just one array"),
        ("run w.npz ragged.npz --lengths x.npy", 1, "holds its own lengths"),
        ("run w.npz x.npy -o x.npy", 1, "would replace x.npy"),
        ("run w.npz x.npy -o ./w.npz", 1, "would replace w.npz"),
        ("run w.npz x.npy -o absent/y.npy", 1, "absent/y.npy: No such file"),
        ("run w.npz x.npy -o y.csv", 1, "must be one sequence"),
        ("run w.npz x.npy -o y.xlsx", 2, "must end in .npy"),
        ("run w.npz x.npy --plot y.txt", 2, "must end in .png"),
        ("run w.npz x.npy --threads 0", 2, "--threads"),
        ("run w.npz", 2, "INPUT"),
        ("inspect x.npy", 1, "one array"),
    ],
)
def test_failure_is_one_message(line, status, message):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    np.save("narrow.npy", X[:, 0, :4])
    np.savez("typo.npz", x=X, length=[1, 2, 3])
    np.savez("ragged.npz", x=X, lengths=[1, 2, 3])
    np.savez("half.npz", x=X, h0=np.zeros((1, 3, 7)))
    result = lstmext_command(line, status)
    assert message in as_on_posix(result.stderr) and result.stdout == ""
    assert status == 2 or len(result.stderr.splitlines()) == 1


def test_inspect():
    np.savez("deep.npz", **torch_weights(layers=2, bidirectional=True, projection=3))
    text = " ".join(lstmext_command("inspect deep.npz").stdout.split())
    assert "lstm 5 -> 6: 7 units, projected to 3, bidirectional 546 parameters" in text
    assert "total 1,148 parameters" in text


def test_profile_has_a_line_for_each_stage():
    np.savez("head.npz", **torch_weights(), fc=normal(2, 7))
    result = lstmext_command("run head.npz x.npy --select .,last,fc --time-major -o y.npy --profile")
    names, times, rates = zip(*(line.rsplit(None, 2) for line in result.stderr.splitlines()[1:]), strict=True)
    assert names == ("1 lstm 5 -> 7", "2 last step", "3 dense 7 -> 2", "total")
    assert float(times[0]) > 0 and [rate == "-" for rate in rates] == [False, True, False, False]


@pytest.mark.parametrize(("hidden", "select"), [(7, "."), (30, "."), (7, ".,last")])
def test_plot_shows_the_inputs_name_as_text(hidden, select):
    np.savez("w.npz", batch_first=False, **torch_weights(hidden=hidden))
    np.save("$a_$.npy", X)
    lstmext_command(f"run w.npz $a_$.npy --select {select} --plot y.svg -o y.npy")
    assert "$a_$.npy" in Path("y.svg").read_text() and np.load("y.npy").shape[-1] == hidden


def test_bench_times_the_call_and_for_a_forward_model_the_step():
    lines = lstmext_command("bench w.npz --steps 9 --batch 2 --seconds 0 --backend blas").stdout.splitlines()
    assert lines[0] == "9 steps of a batch of 2, on blas in float32"
    assert [line.split(":")[0] for line in lines[1:]] == ["call", "step"] and "median of 5" in lines[1]
    np.savez("both.npz", **torch_weights(bidirectional=True), embed=normal(9, 5), fc=normal(2, 14))
    assert "step:" not in lstmext_command("bench both.npz --select embed,.,last,fc --seconds 0").stdout
    program = program_of(lstmext.load("both.npz", select="embed,.,last,fc"))
    assert program.flops({clock: clock.steps(10) for clock in program.clocks}) == [
        0,
        2 * 10 * 2 * 28 * (5 + 7),
        0,
        2 * 2 * 14,
    ]


def test_info_version_and_help(family):
    assert f"kernels  {family}" in lstmext_command("info").stdout
    assert lstmext_command("--version").stdout == f"lstmext {lstmext.__version__}\n"
    assert "lstm-run weights.npz input.npy" in lstmext_command("run --help").stdout
