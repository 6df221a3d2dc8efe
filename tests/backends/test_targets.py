"""Generated code in Node, in Chromium, on an emulated Cortex-M4 and under Wine, against the library.

The speech and keyword models have the shapes of Silero VAD and of TFLite Micro's keyword model. Where the folder of
shared cases is at hand, those two run as well.
"""

import json
import re
import shutil
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings

import lstmext
from lstmext.backends.codegen.javascript import build_command
from lstmext.formats.common.chain import chain_of
from lstmext.ir.stages import Activation, Convolution, Dense, Embedding, Flatten, Softmax, Window

from builders import each, fourier_basis, lstmext_command, model_of, normal, random_call, torch_layer
from generated import CORTEX_M4, FOR_WINDOWS, ON_THE_BOARD, Generated, build
from strategies import networks

pytestmark = [pytest.mark.targets, pytest.mark.filterwarnings("ignore:.*int8 weights")]
ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/codegen.md").read_text("utf-8")
PUBLISHED = ROOT.parent / "shared" / "networks" / "published"


def speech():
    spectrum = Convolution(fourier_basis(256)[..., None], None, Window(256, 128, positions=576))
    mixing = Convolution(normal(128, 3, 258) / 20, normal(128), Window(3, positions=3))
    parts = [spectrum, Activation("abs"), mixing, Activation("relu"), torch_layer(inputs=128, hidden=128)]
    model = model_of(chain_of([*parts, Dense(normal(1, 128)), Activation("sigmoid")], False))
    return model.with_options(rate=16000, frame=576, hop=512)


def keyword():
    parts = [torch_layer(inputs=257, hidden=80), Flatten(49), Dense(normal(3, 3920) / 20), Softmax()]
    return model_of(chain_of(parts, False), precision="int8")


MODELS = {"amplifier": lambda: lstmext.load(ROOT / "examples/amp/amp.nam"), "speech": speech, "keyword": keyword}
if PUBLISHED.is_dir():
    MODELS["published speech"] = lambda: lstmext.load(PUBLISHED / "silero_vad_whole/model.onnx")
    MODELS["published keyword"] = lambda: lstmext.load(PUBLISHED / "tflite_keyword_int8/model.tflite", precision="int8")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepared(name):
    """Saves the model, and returns one sequence for it and the library's result."""
    MODELS[name]().save("model.npz")
    model = lstmext.load("model.npz", precision="full")
    x = normal(49, model.input_size) / 4
    return x, model(x)[0]


def to_webassembly(model=None):
    if not (shutil.which("wasm-ld") and shutil.which("node")):
        pytest.skip("needs clang, lld, wasi-libc and Node")
    if model:
        lstmext.generate_c(model, ".", name="model", target="js")
    else:
        assert build_command("model") in lstmext_command("codegen model.npz -o . --name model --target js").stderr
    subprocess.run([*build_command("model").split(), "-Wall", "-Wextra", "-Werror"], check=True)


def in_node(script, **values):
    """The script has `given`, and what it returns comes back."""
    Path("main.mjs").write_text(f"""
        import * as module from "./model.mjs";
        import {{ readFileSync }} from "node:fs";
        const given = JSON.parse(readFileSync(0, "utf8")), model = await module.load();
        const result = await (async () => {{ {script} }})();
        console.log(JSON.stringify(result, (_, value) => (ArrayBuffer.isView(value) ? [...value] : value)));""")
    return json.loads(subprocess.check_output(["node", "main.mjs"], input=json.dumps(values).encode()))


@pytest.fixture
def page(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    shutil.copy(ROOT / "examples/browser/index.html", tmp_path)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever).start()
    try:
        with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
            (opened := browser.new_page()).goto(f"http://127.0.0.1:{server.server_port}/")
            yield opened
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("name", MODELS)
def test_in_node_and_in_chromium(name, page):
    x, wanted = prepared(name)
    to_webassembly()
    script = "return [...model.run(new Float32Array(given.x))];"
    in_chromium = f'async (given) => {{ const model = await (await import("./model.mjs")).load(); {script} }}'
    for y in (in_node(script, x=x.ravel().tolist()), page.evaluate(in_chromium, {"x": x.ravel().tolist()})):
        np.testing.assert_allclose(y, wanted.ravel(), atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_on_a_cortex_m4(name, tmp_path):
    x, wanted = prepared(name)
    y, _ = Generated(lstmext.load("model.npz"), tmp_path, ON_THE_BOARD)(x[:, None])
    np.testing.assert_allclose(y.ravel(), wanted.ravel(), atol=1e-5)


@pytest.mark.parametrize("name", ["amplifier", "speech", "keyword"])
def test_built_by_gcc_for_windows(name, tmp_path, monkeypatch):
    monkeypatch.setenv("WINEPREFIX", str(tmp_path.parent / "wine"))
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml=")
    x, wanted = prepared(name)
    y, _ = Generated(lstmext.load("model.npz"), tmp_path, FOR_WINDOWS)(x[:, None])
    np.testing.assert_allclose(y.ravel(), wanted.ravel(), atol=1e-5)
    code = build(FOR_WINDOWS, "-S", "model.c", "-o", "-")
    assert "vfmadd" in code or "vmulps" in code
    assert not re.findall(r"vmov(?:ap[sd]|dqa).*(?:\(%r[sb]p.*%ymm|%ymm.*\(%r[sb]p).*", code)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "amplifier"])
def test_it_fits_a_cortex_m4_as_the_command_says(name):
    prepared(name)
    told = lstmext_command("codegen model.npz -o . --name model").stderr
    weights, session = (1000 * float(size.replace(",", "")) for size in re.findall(r"([\d.,]+) KB", told)[:2])
    Path("session.c").write_text('#include "model.h"\nmodel_session session;\n')
    build(CORTEX_M4, "-nostartfiles", "-Wl,--entry=model_run", "model.c", "session.c", "-o", "firmware", "-lm")
    flash, _, ram = map(int, subprocess.check_output(["arm-none-eabi-size", "firmware"]).split()[6:9])
    print(f"{name}: {flash:,} bytes of flash, and {ram:,} of RAM")
    assert abs(ram - session) < 200 and ram < 40_000 and weights < flash < weights + 16_000
    assert flash < 180_000 or "speech" in name


@pytest.mark.parametrize("name", [name for name in MODELS if "keyword" not in name])
def test_the_example_page_on_a_sound_that_is_picked(name, page):
    prepared(name)
    to_webassembly()
    rate = int(lstmext.load("model.npz").sample_rate)
    soundfile.write("sound.wav", normal(512 * 20) / 8, rate, "FLOAT")
    lstmext_command("run model.npz sound.wav -o wanted.npy")
    page.get_by_label("Pick a sound").set_input_files("sound.wav")
    with page.expect_download() as download:
        page.get_by_text("Save it as CSV").click()
    assert page.get_by_role("status").inner_text().startswith("Done")
    np.testing.assert_allclose(np.loadtxt(download.value.path(), skiprows=1), np.load("wanted.npy").ravel(), atol=1e-5)

    page.get_by_label("Pick a sound").set_input_files("model.h")
    page.get_by_text("Error:").wait_for()
    assert page.get_by_text("Save it as CSV").is_hidden()


def test_the_manuals_commands_and_script():
    prepared("amplifier")
    to_webassembly()
    Path("main.mjs").write_text(re.search(r"```js\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert build_command("model") in MANUAL
    assert subprocess.check_output(["node", "main.mjs"], text=True) == "16000 128\n"


def test_streams_keep_their_own_states_while_the_memory_grows():
    x, wanted = prepared("speech")
    to_webassembly()
    found = in_node(
        """const x = new Float32Array(given.x), [a, b] = [model.stream(), model.stream()], ys = [];
        for (let at = 0; at < 9; at++) ys.push(a.step(x.subarray(576 * at, 576 * (at + 1))));
        b.feed(new Float32Array(576 * 3000));
        ys.push(a.feed(x.subarray(576 * 9)), a.feed(new Float32Array()));
        b.reset();
        const again = await module.load(readFileSync("model.wasm"));
        return [ys.flatMap((y) => [...y]), b.feed(x), again.run(x), module.sampleRate, module.frame, module.hop];""",
        x=x.ravel().tolist(),
    )
    assert found[0] == found[1] == found[2] and found[3:] == [16000, 576, 512]
    np.testing.assert_allclose(found[0], wanted.ravel(), atol=1e-5)


def test_samples_in_blocks_of_any_size_are_framed():
    prepared("speech")
    to_webassembly()
    sound = normal(512 * 9) / 8
    script = """const stream = model.stream(), sound = new Float32Array(given.sound);
        const ends = [0, 0, 1, 511, 512, 2000, 4608];
        stream.feedSamples(sound.subarray(0, 700));
        stream.reset();
        return ends.slice(1).map((end, at) => stream.feedSamples(sound.subarray(ends[at], end)));"""
    found = in_node(script, sound=sound.tolist())
    assert list(map(len, found)) == [0, 0, 0, 1, 2, 6]
    soundfile.write("sound.wav", sound, 16000, "FLOAT")
    lstmext_command("run model.npz sound.wav -o wanted.npy")
    np.testing.assert_allclose(np.concatenate(found), np.load("wanted.npy").ravel(), atol=1e-5)


def test_the_manuals_audio_worklet(page):
    prepared("amplifier")
    to_webassembly()
    Path("worklet.mjs").write_text(re.findall(r"```js\n(.*?)```", MANUAL, re.DOTALL)[1])
    script = """async (x) => {
        const context = new OfflineAudioContext(1, x.length, 16000), buffer = context.createBuffer(1, x.length, 16000);
        await context.audioWorklet.addModule("worklet.mjs");
        const bytes = await (await fetch("model.wasm")).arrayBuffer();
        const node = new AudioWorkletNode(context, "model", { processorOptions: { bytes } });
        buffer.copyToChannel(new Float32Array(x), 0);
        const source = new AudioBufferSourceNode(context, { buffer });
        source.connect(node).connect(context.destination);
        source.start();
        await new Promise((resolve) => setTimeout(resolve, 500));
        return [...(await context.startRendering()).getChannelData(0)];
    }"""
    x, y = normal(1280, 1) / 8, []
    for _ in range(20):  # The worklet is silent until it has loaded, and a busy machine may render before that.
        if (y := page.evaluate(script, x.ravel().tolist()))[0]:
            break
    np.testing.assert_allclose(y, lstmext.load("model.npz")(x)[0].ravel(), atol=1e-5)


def test_a_closed_stream_gives_its_memory_back():
    prepared("speech")
    to_webassembly()
    script = """let stream;
        for (let count = 0; count < 20000; count++) (stream = model.stream()).close(); // Open, they would pass 4 GB.
        stream.close();
        try { stream.reset(); } catch (error) { return error.message; }"""
    assert in_node(script) == "the stream is closed"


def test_bad_calls_in_javascript():
    to_webassembly(model_of(chain_of([Embedding(normal(9, 5)), torch_layer(), Flatten(3)], False)))
    calls = {
        "model.run(new Float32Array(3))": "x must be of the type Int32Array",
        "model.run(Int32Array.of(1, 9, 2))": "outside its table; x has 9, but takes 0 to 8",
        "model.run(new Int32Array(4))": "at most 3; the steps given were 4",
        "model.run()": "the model takes x",
        "module.load({})": "load takes a URL",
        "model.stream()": "can't stream; use run",
        "module.load(Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0))": "build it again",
    }
    tries = ", ".join(f"async () => {call}" for call in calls)
    messages = in_node(f"return Promise.all([{tries}].map((call) => call().catch((error) => error.message)));")
    assert all(part in message for part, message in zip(calls.values(), messages, strict=True)), messages


@settings(max_examples=10)
@given(spec=networks())
def test_any_network_in_node(spec):
    model = model_of(replace(spec, initial_h=None, initial_c=None), "simd", "float32")
    x = [
        part[0] if port.kind == "vector" else part[:, 0]
        for part, port in zip(each(random_call(model, 6, 1)[0]), model.inputs, strict=True)
    ]
    to_webassembly(model)
    script = """const types = module.inputs.map((port) => (port.kind === "tokens" ? Int32Array : Float32Array));
        return [model.run(...given.x.map((x, at) => types[at].from(x)))].flat();"""
    found, wanted = in_node(script, x=[part.ravel().tolist() for part in x]), each(model(x if x[1:] else x[0])[0])
    for y, one in zip(found, wanted, strict=True):
        np.testing.assert_allclose(np.array(y, float), one.ravel(), atol=1e-4, rtol=1e-4)
