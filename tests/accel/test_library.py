import os
import subprocess
import sys

import pytest
from helpers import KERNELS_EXPECTED

if not KERNELS_EXPECTED:
    pytest.skip("the kernels need an x86 CPU with AVX2", allow_module_level=True)

from stability_gap.accel.kernels import cpu, library

SHOW_FALLBACK = """
import stability_gap, json
result = stability_gap.run("scenario.steps_per_task=2", "scenario.angles=[0,9]", progress=False)
print(json.loads((result.folder / "run.json").read_text())["fallback"])
"""


@pytest.mark.parametrize(
    ("variables", "numba", "reason"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, None, "lacks AVX2"),
        ({}, "raise AttributeError('a slip')", "AttributeError: a slip"),
        ({}, "import os; os.abort()", "status -6"),
    ],
)
def test_a_compiler_that_cannot_work_is_a_fallback(tmp_path, variables, numba, reason):
    if numba:
        (tmp_path / "numba.py").write_text(numba)
    cold = os.environ | variables | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SHOW_FALLBACK]
    assert reason in subprocess.check_output(command, env=cold, cwd=tmp_path, text=True)


def test_a_cpu_without_avx2_is_recognised(monkeypatch):
    assert library.has_avx2()
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+sse4.2,-avx2")
    assert not library.has_avx2()


def test_numbas_variables_take_instructions_away_and_never_add_any(monkeypatch):
    before = library.cache_files()
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma,-avx512f,+imagined")
    assert library.has_avx2() and not cpu.has("avx512f") and not cpu.has("imagined")
    assert library.cache_files() != before


def test_another_numba_has_another_cache(monkeypatch):
    before = library.cache_files()
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")  # As in a sweep's workers.
    assert library.cache_files() == before
    monkeypatch.setattr(library, "version", lambda package: "0.1")
    assert library.cache_files() != before


def test_compiled_code_is_cached_and_a_damaged_or_unwritable_cache_is_survived(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    assert [library._code(lambda code=code: code) for code in (b"first", b"second")] == [
        b"first"
    ] * 2
    (path,) = library.cache_files()
    path.write_bytes(path.read_bytes()[:-1])
    assert library._code(lambda: b"third") == b"third"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(path / "below a file"))
    assert library._code(lambda: b"fourth") == b"fourth"
