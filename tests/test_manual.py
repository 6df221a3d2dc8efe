"""The manual's examples run as they are printed, on files of the names that they use.

The C of codegen.md is built in backends/test_codegen*.py.
"""

import ast
import asyncio
import inspect
import io
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from onnx_graphs import voice_detector
from scipy.signal import lfilter
from scipy.special import expit, softmax

import lstmext
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Input, Join

from builders import assert_same_bits, lstmext_command, model_of, normal, spec_of, torch_model

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "data" / "cases"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture(autouse=True)
def beside_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def blocks_of(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_code(*blocks, **given):
    """Returns the names that the blocks leave."""
    names = {"lstmext": lstmext, "np": np, "asyncio": asyncio} | given
    for block in blocks:
        if waiting := eval(compile(block, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            asyncio.run(waiting)
    return names


def run_commands_of(page, pattern="", swaps=None):
    """What our commands print, for each line of a page that matches."""
    text = (ROOT / page).read_text("utf-8").replace("\\\n", "")
    for printed, ours in (swaps or {}).items():
        text = text.replace(printed, ours)
    lines = re.findall(
        r"^lstmext ([^#\n]*)", re.sub("^lstm-run", "lstmext run", text, flags=re.MULTILINE), re.MULTILINE
    )
    commands = [line for line in lines if re.match(r"(run|\w+ \S+\.\w+)( |$)", line) and re.search(pattern, line)]
    assert commands
    return [lstmext_command(line) for line in commands]


def copy_case(name, model):
    """Returns its x and the y that its framework gave."""
    shutil.copy(next((CASES / name).glob("model.*")), model)
    x, y = np.load(CASES / name / "input.npz")["x"], np.load(CASES / name / "expected.npz")["y"]
    np.save("input.npy", x)
    return x, y


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", one.replace(" ", "-")) for one in headings], (page.name, anchor)


def test_arrays_in_the_readme():
    names = run_code(blocks_of("README.md")[0])
    assert names["y"].shape == (500, 4)
    assert abs(names["y_t"] - names["y"][-1]).max() < 1e-6


def test_your_own_model_in_the_readme():
    x, y = copy_case("keras3_embedding", "model.keras")
    Path("inputs").mkdir()
    np.save("inputs/one.npy", x)
    assert len(run_commands_of("README.md", r"^(?!.*csv).* model\.")) == 5
    assert_allclose(np.load("results/one.npy"), y, atol=2e-5)
    assert Path("src/m.c").exists()


def test_the_forecast_keeps_the_weekly_pattern(monkeypatch):
    run_commands_of("README.md", "visits.csv")
    ahead = pd.read_csv("next.csv", parse_dates=["Date"])
    assert list(ahead.Date) == list(pd.date_range("2025-12-31", periods=30))
    by_day = ahead.groupby(ahead.Date.dt.day_name()).y.mean()
    assert (by_day.idxmax(), by_day.idxmin()) == ("Saturday", "Sunday")

    names = run_code(*blocks_of("docs/tables.md"))
    monkeypatch.chdir("examples/forecast")
    run_commands_of("docs/tables.md")
    fitted = names["fitted"]
    assert_allclose(names["ahead"].Visits, ahead.y, rtol=1e-6)
    assert_allclose(fitted.Visits, pd.read_csv("fitted.csv").Visits, rtol=1e-6)
    assert fitted.attrs["scores"]["Visits"]["rmse"] < 0.25 * fitted.Visits_actual.std()


@pytest.mark.parametrize("page", ["README.md", "docs/sound.md"])
def test_the_amplifier_sounds_like_its_overdrive(page):
    run_commands_of(page, "guitar.wav")
    clean, loud = (soundfile.read(name)[0] for name in ("examples/amp/guitar.wav", "loud.wav"))
    wanted = lfilter([0.5], [1, -0.5], 0.7 * np.tanh(8 * clean))
    assert (loud - wanted).std() < 0.03 * wanted.std()


@pytest.mark.parametrize("page", ["README.md", "docs/sound.md"])
def test_segments_of_speech(page):
    onnx.save(voice_detector(), "silero_vad.onnx")
    soundfile.write("talk.mp3", normal(44100) / 9, 44100)
    assert run_commands_of(page, "talk.mp3")
    assert pd.read_csv("speech.csv").values.tolist() == [[0, 1]]


def test_the_calls_of_the_api_have_these_arguments():
    (block,) = blocks_of("docs/api.md", "text")
    calls = re.findall(r"= model\.?(\w*)\((.*?)\)", block)
    assert len(calls) == len(block.splitlines())
    for name, printed in calls:
        parameters = inspect.signature(getattr(torch_model(), name or "__call__")).parameters
        for argument, default in re.findall(r"(\w+)=(\w+)", printed):
            assert repr(parameters[argument].default) == default, (name, argument)


def test_a_stream_gives_what_the_call_gives():
    names = run_code(*blocks_of("docs/api.md")[:2])
    assert names["x"].shape == (500, 2)
    assert_allclose(np.vstack([names["first"], names["rest"]]), names["y"], atol=1e-6)


def test_rows_background_calls_and_observers(capsys):
    _, _, rows, background, observers = blocks_of("docs/api.md")
    model, decoder, x, lengths = torch_model(), torch_model(inputs=7), normal(6, 3, 5), [6, 2, 4]
    assert_allclose(run_code(rows, model=model, x=x[0])["y"], model(x)[0][0], atol=1e-6)
    names = run_code(background, encoder=model, decoder=decoder, x=x, lengths=lengths)
    assert_same_bits((names["y"], names["state"]), decoder(model(x, lengths=lengths)[0]))
    run_code(observers, model=model, x=x)
    assert "lstm" in capsys.readouterr().out.lower()


def test_the_stages_that_inspect_lists():
    (inspected,) = run_commands_of("docs/networks.md")
    assert inspected.stdout.endswith(*blocks_of("docs/networks.md", "text"))


def test_several_inputs_and_outputs(capsys):
    inputs = [Node(Input(f"x{at}", "sequence", 5)) for at in range(3)]
    layers = [Node(spec_of(torch_model()).layers[0], (at,)) for at in range(3)]
    nodes = (*inputs, *layers, Node(Join("add"), (4, 5)))
    model = model_of(Spec(nodes, (Output("y0", 3), Output("y1", 6))))
    names = run_code(*blocks_of("docs/networks.md"), model=model, **{f"x{at}": normal(6, 2, 5) for at in range(3)})
    assert_array_equal(names["y1"], 2 * names["y0"])
    assert "y1 sequence 7 None" in capsys.readouterr().out


def test_a_run_carries_on_from_a_state():
    shutil.copy("examples/weights.npz", ".")
    x = np.load("examples/input.npy")
    for name, part in {"input": x, "part1": x[:200], "part2": x[200:]}.items():
        np.save(name, part)
    printed = run_commands_of("docs/cli.md")[-1].stdout_bytes
    assert_array_equal(np.load(io.BytesIO(printed)), lstmext.load("weights.npz")(x)[0][200:])


def test_batch_jobs():
    from distributed import LocalCluster

    x, y = copy_case("export_legacy_last_step", "model.onnx")
    model = lstmext.load("model.onnx")
    model.save("model.npz")
    for folder in ("recordings", "data/recordings"):
        Path(folder).mkdir(parents=True)
        np.save(f"{folder}/one.npy", x)
    run_commands_of("docs/batch.md", "--resume")
    assert len(run_code(*blocks_of("docs/batch.md"), model=model)["report"].skipped) == 1
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        swaps = {"tcp://scheduler:8786": cluster.scheduler_address, " /data": " data"}
        run_commands_of("docs/batch.md", "--scheduler", swaps)
    for folder in ("results", "data/results"):
        assert_allclose(np.load(f"{folder}/one.npy"), y, atol=2e-5)


def test_precisions():
    x, y = copy_case("export_legacy_last_step", "model.onnx")
    compared, _, _ = run_commands_of("docs/precision.md")
    assert "int8" in compared.stdout and lstmext.load("small.npz").precision == "int8"
    assert_allclose(run_code(*blocks_of("docs/precision.md"))["model"](x)[0], y, atol=1e-3)


def test_generating_c():
    for name in ("clean", "crunch"):
        shutil.copy("examples/weights.npz", f"{name}.npz")
    copy_case("tflite_converted_stacked_head", "keyword.tflite")
    run_commands_of("docs/codegen.md")
    assert Path("src/amp.weights").read_bytes() == Path("models/crunch.weights").read_bytes()


def test_the_gpu_page(opencl):
    names = run_code(*blocks_of("docs/gpu.md"))
    assert abs(names["y"].get() - names["model"](names["x"])[0]).max() < 1e-6


def test_the_tflite_page():
    x, y = copy_case("tflite_converted_stacked_head", "model.tflite")
    assert_allclose(run_code(*blocks_of("docs/tflite.md"), x=x)["y"], y, atol=2e-5)


def test_the_amplifier_makes_a_tone_louder():
    loud = run_code(*blocks_of("docs/json.md"))["loud"]
    assert loud.shape == (16000, 1)
    assert loud.std() > 0.3


def test_opening_a_bundle():
    description = run_code(*blocks_of("docs/bundle.md"))["description"]
    assert (description["version"], description["model"]["type"]) == (3, "network")


def test_the_step_of_the_cell():
    W, R, b, x, h, c = normal(16, 5), normal(16, 4), normal(16), normal(5), *normal(2, 4)
    names = run_code(*blocks_of("docs/cell.md"), W=W, R=R, b=b, x=x, h=h, c=c, sigmoid=expit)
    _, state = lstmext.LSTM.from_flat([W, R, b, 0 * b])(x[None], (h[None], c[None]))
    assert_allclose(np.vstack(state), [names["h"], names["c"]], atol=1e-6)


def test_timing_your_own_model():
    (timed,) = run_commands_of("docs/performance.md", swaps={"--steps 500": "--steps 500 --seconds 0"})
    assert "500" in timed.stdout


def test_constants_and_the_operator_of_onnx():
    _, constants, _, operator = blocks_of("docs/onnx.md")
    onnx.save(voice_detector(), "silero_vad.onnx")
    assert run_code(constants)["model"].sample_rate == 8000
    arrays = {
        "X": normal(6, 3, 5),
        "W": normal(2, 16, 5),
        "R": normal(2, 16, 4),
        "B": normal(2, 32),
        "P": normal(2, 12),
    }
    states = {"initial_h": normal(2, 3, 4), "initial_c": normal(2, 3, 4), "sequence_lens": np.array([6, 2, 4])}
    assert run_code(operator, **arrays, **states)["Y"].shape == (6, 2, 3, 4)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def classifier(torch):
    """A module, its example, and its y."""

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.fc = torch.nn.Embedding(9, 5), torch.nn.Linear(7, 3)
            self.rnn = torch.nn.LSTM(5, 7, batch_first=True)

        def forward(self, x):
            return self.fc(self.rnn(self.embed(x))[0][:, -1]).softmax(-1)

    torch.manual_seed(0)
    net, x = Classifier().eval(), torch.randint(9, (2, 6))
    return net, x, net(x).detach().numpy()


def test_the_pytorch_page(torch):
    whole, accelerate, save, load = blocks_of("docs/pytorch.md")
    names = run_code(whole)
    net, x = names["net"], names["x"]
    y = net(x).detach().numpy()
    assert_allclose(names["y"], y, atol=1e-6)
    assert_allclose(lstmext.load("model.npz")(x.numpy())[0], y, atol=1e-6)

    names = run_code(save, load, net=net, torch=torch)
    assert_allclose(names["model"](x.numpy())[0], y, atol=1e-6)
    assert names["lstm"].output_size == 64

    assert_allclose(run_code(accelerate, net=net, x=x, torch=torch)["y"], y, atol=1e-6)
    assert type(net.lstm) is not torch.nn.LSTM


def test_pytorch_in_the_readme(classifier):
    net, x, y = classifier
    run_code(blocks_of("README.md")[1], net=net, example_input=x)
    assert_allclose(lstmext.load("model.npz")(x.numpy())[0], y, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore::FutureWarning")
def test_exporting_to_onnx(torch, classifier):
    net, x, y = classifier
    assert_allclose(run_code(blocks_of("docs/onnx.md")[0], net=net, example=x)["y"], y, atol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Exporting a model to ONNX", "ignore:Converting a")
def test_selecting_from_onnx(torch):
    names = run_code(blocks_of("docs/pytorch.md")[0])
    torch.onnx.export(names["net"], (names["x"],), "model.onnx", dynamo=False)
    logits = run_code(blocks_of("docs/onnx.md")[2])["part"](names["x"].numpy())[0]
    assert_allclose(softmax(logits, axis=-1), names["y"], atol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*holds weights alone")
def test_the_keras_page():
    from keras_models import TOKENS, L, build

    layers = [L.Embedding(9, 5, name="embedding"), L.Bidirectional(L.LSTM(4), name="bidirectional")]
    net = build([*layers, L.Dense(3, "softmax", name="dense")], functional=False)
    net.save_weights("model.weights.h5")
    whole, live, weights_alone = blocks_of("docs/keras.md")
    y = net(TOKENS).detach().numpy()
    assert_allclose(run_code(whole, net=net, x=TOKENS)["y"], y, atol=1e-6)
    run_code(live, net=net)
    assert_allclose(lstmext.load("model.npz")(TOKENS)[0], y, atol=1e-6)
    assert_allclose(run_code(weights_alone)["model"](TOKENS)[0], y, atol=1e-6)


def test_in_place_of_onnx_runtime():
    onnx.save(voice_detector(), "silero_vad.onnx")
    frames = normal(3, 1, 576)
    names = run_code(*blocks_of("docs/onnxruntime.md"), frames=frames, path="silero_vad.onnx")
    assert_allclose(names["speech"], lstmext.load("silero_vad.onnx")(frames, batch_first=False)[0][-1], atol=1e-6)
    assert type(names["session"]).__module__.startswith("lstmext")
