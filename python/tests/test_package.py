"""What the wheel brings beside the functions, used from another folder."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import skinnygemm as sg

COMMAND = Path(sys.executable).with_name("skinnygemm")


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


def test_the_command_runs_and_passes_on_its_status(tmp_path):
    layer = ["--m", "1", "--n", "64", "--k", "256", "--device", "cpu"]
    assert json.loads(run(COMMAND, "bench", *layer, "--json", cwd=tmp_path).stdout)["rows"][0]["verified"]
    assert run(sys.executable, "-m", "skinnygemm", "--version", cwd=tmp_path).stdout == f"skinnygemm {sg.__version__}\n"
    for arguments, cause in [
        (["--format", "int7"], "unknown format"),
        (["--frmat"], "--frmat"),
        ([b"./\xff"], "\\xFF"),
    ]:
        done = run(COMMAND, "bench", *arguments, cwd=tmp_path)
        assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_the_command_stops_at_an_interrupt(tmp_path):
    arguments = [COMMAND, "tune", "--m", "1:8192", "--n", "2048", "--k", "2048", "--device", "cpu", "-o", "t.csv"]

    def listen():
        """A job in the background inherits that the signal is ignored."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, preexec_fn=listen) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"8192" not in process.stdout.read()
        assert process.wait() == -signal.SIGINT


def test_the_threads_of_busy_processes_load_nvrtc_from_its_wheel(tmp_path, monkeypatch):
    monkeypatch.delenv("SKINNYGEMM_CUDA_LIBS", raising=False)
    command = [sys.executable, "-m", "skinnygemm", "compile", "--n=64", "--k=128", "--m=1,16,64", "--target=sm_90a"]
    caches = [os.environ | {"SKINNYGEMM_CACHE_DIR": str(tmp_path / str(i))} for i in range(6)]
    processes = [subprocess.Popen(command, env=cache) for cache in caches]
    assert [process.wait() for process in processes] == [0] * 6


def test_the_wheel_has_its_stubs_extras_and_licence():
    installed = importlib.metadata.distribution("skinnygemm")
    assert {"py.typed", "_core.pyi", "LICENSE"} <= {file.name for file in installed.files}
    for extra in ["cu12", "cu13"]:
        assert any("nvrtc" in requirement and f"'{extra}'" in requirement for requirement in installed.requires)


def test_the_numpy_example_runs(tmp_path):
    done = run(sys.executable, Path(__file__).parents[2] / "examples/with_numpy.py", cwd=tmp_path)
    assert 0.05 < float(done.stdout.split()[-1]) < 0.25, done.stderr
