import logging

import pytest
from huggingface_hub import constants

from uniperceiver.kernels import library
from uniperceiver.kernels.library import kernels, supported

pytestmark = pytest.mark.skipif(not supported(), reason="needs AVX2 or ARM's dot products")


def test_kernels_are_compiled_once_and_then_need_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "my cache"))
    first = kernels.__wrapped__()
    assert first.name.startswith(supported()[0])
    assert [each.stem for each in (tmp_path / "my cache" / "uniperceiver" / "kernels").iterdir()] == [first.name]
    monkeypatch.setenv("CC", "no-such-compiler")
    assert kernels.__wrapped__().name == first.name


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "no-such-compiler"), ("cc -bad-flag", "bad-flag")]
)
def test_without_a_compiler_the_cause_is_named(tmp_path, monkeypatch, caplog, compiler, cause):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.WARNING):
        assert kernels.__wrapped__() is None
    assert "GCC or Clang" in caplog.text and cause in caplog.text
    assert not list((tmp_path / "uniperceiver" / "kernels").iterdir())


def test_a_cache_that_cannot_be_written_is_not_needed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "file"))
    assert kernels.__wrapped__().packed_size(1, 1) == kernels().packed_size(1, 1) > 0


def test_pytorchs_variable_holds_them_to_avx2(monkeypatch):
    monkeypatch.setattr(library.torch.cpu, "get_capabilities", lambda: dict.fromkeys(("avx2", "avx_vnni"), True))
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    assert supported() == ["avx_vnni", "avx2"]
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert supported() == ["avx2"]
