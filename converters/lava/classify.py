"""Run this folder's spiking network in Lava. Needs Python 3.10 and lava-nc 0.10.0, and nothing else.

    python classify.py                         check Lava's spikes against golden.npz
    python classify.py inputs.npy              print a class for each sample
    python classify.py inputs.npy -o out.npz   save the outputs too; with --record, also every spike

Samples are streamed back to back, one every `period` steps. The first period carries none, since neurons fire freely
until their first reset. Spike trains are read in the form that the network was converted with.
Populations are (width, height, channels), as Lava has it; files are in PyTorch's order.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2SimCfg
from lava.proc.conv.process import Conv
from lava.proc.dense.process import Dense
from lava.proc.io.extractor import Extractor, PyLoihiExtractorModel
from lava.proc.io.source import RingBuffer
from lava.proc.lif.process import LIFReset
from lava.proc.sparse.process import DelaySparse, Sparse
from scipy.sparse import csr_matrix

FOLDER = Path(__file__).resolve().parent
NETWORK = json.loads((FOLDER / "network.json").read_text(encoding="utf-8"))
ARRAYS = np.load(FOLDER / "weights.npz")
PERIOD = NETWORK["period"]
# The input waits in memory, so a long file is cut into runs of about this many values.
RUN_VALUES = 1 << 25


def encode(x: Any) -> Any:
    """Inputs [N, ...], or trains [N, time, ...], to graded spikes [N, 1 or time, size]. 8-bit images are scaled."""
    encoder = NETWORK["encoder"]
    image = x.dtype == np.uint8 and encoder["time_axis"] is None
    x = np.divide(x, 255, dtype=np.float32) if image else x.astype(np.float32)
    forms = [[encoder["duration"], *encoder["shape"]], *([encoder["shape"]] if encoder["time_axis"] is None else [])]
    if not len(x) or [n for n in x.shape[1:] if n != 1] not in ([n for n in form if n != 1] for form in forms):
        raise ValueError(f"The network takes a batch of samples of shape {forms[-1]}, not {x.shape}.")
    if encoder["spiking"] and (x != np.rint(x)).any():
        raise ValueError("The network takes spikes, but the input has fractions.")
    if not np.abs(x).max() <= encoder["largest_input"]:
        raise ValueError("The input is not finite, or far outside its calibrated range. Scale it as in calibration.")
    low, gain = ARRAYS["encoder.low"][:, None], ARRAYS["encoder.gain"][:, None]
    size = int(np.prod(encoder["shape"]))
    codes = np.rint((x.reshape(-1, len(low), size // len(low)) - low) * gain)
    return codes.clip(-encoder["limit"], encoder["limit"]).astype(np.int32).reshape(len(x), -1, size)


def decode(voltage: Any) -> Any:
    """The read-out's voltages [N, size] to outputs in the model's own units."""
    readout = NETWORK["readout"]
    scores = (voltage * ARRAYS["readout.scale"] + ARRAYS["readout.offset"]).reshape(len(voltage), *readout["shape"])
    if readout["activation"] == "sigmoid":
        scores = np.exp(scores - np.logaddexp(0, scores))
    elif readout["activation"] != "none":
        scores = scores - np.logaddexp.reduce(scores, readout["axis"], keepdims=True)
        scores = np.exp(scores) if readout["activation"] == "softmax" else scores
    return scores.astype(np.float32)


def build(codes: Any) -> dict[str, Any]:
    """The process graph, fed with `codes` after one empty period: the sources and populations, by name."""
    stream = np.zeros((codes.shape[2], len(codes) + 2 + NETWORK["last_start"] // PERIOD, PERIOD), np.int32)
    stream[:, 1 : len(codes) + 1, : NETWORK["encoder"]["duration"]] = codes.transpose(2, 0, 1)
    processes = {"input": RingBuffer(data=stream.reshape(len(stream), -1)), "clock": RingBuffer(data=ARRAYS["clock"])}
    for population in NETWORK["populations"]:
        processes[population["name"]] = LIFReset(
            shape=tuple(population["shape"]),
            du=population["du"],
            dv=population["dv"],
            vth=population["vth"],
            bias_mant=ARRAYS[population["key"] + ".bias_mant"],
            bias_exp=ARRAYS[population["key"] + ".bias_exp"],
            reset_interval=PERIOD,
            reset_offset=(population["start"] + 1) % PERIOD,  # Lava counts steps from 1.
        )
    for projection in NETWORK["projections"]:
        connect(processes[projection["source"]].s_out, projection, processes[projection["target"]].a_in)
    return processes


def connect(source: Any, projection: dict[str, Any], target: Any) -> None:
    key = projection["key"]
    weight = ARRAYS[key + ".weight"].astype(np.int32)
    if projection["process"] == "Conv":
        geometry = {name: tuple(projection[name]) for name in ("stride", "padding", "dilation")}
        conv = Conv(weight=weight, input_shape=source.shape, groups=projection["groups"], **geometry)
        source.connect(conv.s_in)
        conv.a_out.connect(target)
        return
    options = {name: projection[name] for name in ("weight_exp", "num_message_bits")}
    if projection["process"] == "Dense":
        synapses = Dense(weights=weight, **options)
    else:
        matrix = csr_matrix((weight, ARRAYS[key + ".indices"], ARRAYS[key + ".indptr"]), (target.size, source.size))
        # Every synapse takes one step, and `delays` come on top of that.
        extra = projection["delay"] - 1
        synapses = DelaySparse(weights=matrix, delays=extra, **options) if extra else Sparse(weights=matrix, **options)
    source.flatten().connect(synapses.s_in)
    synapses.a_out.reshape(target.shape).connect(target)


@contextmanager
def running(process: Any, config: Any) -> Iterator[None]:
    """Start and stop Lava's workers. Lava would wait for ever on one that fails, so that ends the program."""
    others = set(multiprocessing.active_children())
    process.create_runtime(config)
    workers: list[Any] = [c for c in set(multiprocessing.active_children()) - others if hasattr(c, "exception")]
    stopping = threading.Event()

    def watch() -> None:
        while not stopping.wait(1):
            for failure in (worker.exception for worker in workers if worker.exception or not worker.is_alive()):
                print(failure[1] if failure else "RuntimeError: a worker was killed", file=sys.stderr, flush=True)
                for worker in multiprocessing.active_children():
                    worker.terminate()
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    stopping.set()
    watcher.join()
    process.stop()


def run(codes: Any, record: bool) -> dict[str, Any]:
    """Stream `codes` through one process graph.

    Returns the read-out's `voltage` and, if recording, each population's packed spikes [N, period, bytes] over the
    period from its own start.
    """
    processes, count = build(codes), len(codes)
    readout, populations = processes[NETWORK["readout"]["population"]], NETWORK["populations"] if record else []
    probes, results = {}, {}
    for population in populations:
        spikes = processes[population["name"]].s_out
        probes[population["key"]] = Extractor(shape=spikes.shape, buffer_size=4)
        spikes.connect(probes[population["key"]].in_port)
        results[population["key"]] = np.zeros((count, PERIOD, (spikes.size + 7) // 8), np.uint8)
    config = Loihi2SimCfg(select_tag="fixed_pt", exception_proc_model_map={Extractor: PyLoihiExtractorModel})
    # Pause as each sample's output is ready, to read it, and stop when every population has had its last period.
    ready = [(sample + 1) * PERIOD + NETWORK["latency"] for sample in range(count)]
    end = (count + 1) * PERIOD + NETWORK["last_start"] if record else ready[-1]
    now, voltages = 0, []
    with running(readout, config):
        for pause in sorted({*ready, end}):
            readout.run(RunSteps(pause - now, blocking=False), config)
            for step in range(now, pause) if record else []:
                for population in populations:
                    spikes = probes[population["key"]].receive()
                    sample, moment = divmod(step - PERIOD - population["start"], PERIOD)
                    if 0 <= sample < count:
                        results[population["key"]][sample, moment] = np.packbits(spikes.T.ravel() > 0)
                print(f"step {step + 1} of {end}", end="\r", file=sys.stderr, flush=True)
            readout.wait()
            now = pause
            if pause in ready:
                voltages.append(readout.v.get().T.ravel().astype(np.int64))
    return {"voltage": np.stack(voltages), **results}


def classify(x: Any, record: bool = False) -> dict[str, Any]:
    """What `run` returns, and the `output`, for any number of samples."""
    # Lava keeps about 32 files open for each layer.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if most == resource.RLIM_INFINITY else most, most))
    codes = encode(x)
    size = max(8, RUN_VALUES // (codes.shape[2] * PERIOD))
    runs = [run(codes[first : first + size], record) for first in range(0, len(codes), size)]
    results = {key: np.concatenate([part[key] for part in runs]) for key in runs[0]}
    return {"output": decode(results["voltage"]), **results}


def check_golden() -> int:
    golden = np.load(FOLDER / "golden.npz")
    results = classify(golden["inputs"], record=True)
    keys = [population["key"] for population in NETWORK["populations"]]
    wrong = sum(int(np.unpackbits(results[key] ^ golden[key]).sum()) for key in keys)
    wrong += int((~np.isclose(results["output"], golden["output"], rtol=1e-6, atol=1e-30)).sum())
    print(f"{wrong} mismatches in {sum(int(np.unpackbits(golden[key]).sum()) for key in keys)} spikes")
    return 1 if wrong else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="?", type=Path, help="an .npy file, or an .npz file that holds x")
    parser.add_argument("-o", "--output", type=Path, help="a new .npz file to write")
    parser.add_argument("--record", action="store_true", help="save every spike too")
    options = parser.parse_args()
    if options.inputs is None:
        return check_golden()
    if options.output and options.output.exists():
        parser.error(f"{options.output} exists. Choose another name.")
    try:
        x = np.load(options.inputs)
        x = x if isinstance(x, np.ndarray) else x["x"]
        x = x.swapaxes(0, 1) if NETWORK["encoder"]["time_axis"] == 0 else x
        encode(x)
    except (OSError, EOFError, KeyError, ValueError) as error:
        parser.error(str(error))
    results = classify(x, options.record)
    if options.output:
        np.savez_compressed(options.output, **results)
    for output in results["output"]:
        if output.ndim == 1 and len(output) > 1:
            best = int(output.argmax())
            print(repr(NETWORK["classes"][best])[1:-1] if NETWORK["classes"] else best)
        else:
            print(output.tolist())
    return 0


if __name__ == "__main__":
    sys.exit(main())
