import subprocess
import sys

import pytest
import vllm
from vllm import envs

import vllm_ck_moe
from vllm_ck_moe import hooks, loading, settings


@pytest.fixture
def installs(monkeypatch):
    """A clean environment, and a list that grows each time the plugin would install itself."""
    calls = []
    for name in settings.DEFAULTS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(hooks, "install", lambda: calls.append(settings.current_mode()))
    return calls


@pytest.mark.parametrize(("value", "expected"), [("", ["auto"]), ("require", ["require"]), ("off", [])])
def test_mode_decides_whether_the_plugin_installs(installs, monkeypatch, value, expected):
    monkeypatch.setenv("VLLM_CK_MOE", value)
    vllm_ck_moe.register()
    assert installs == expected


@pytest.mark.parametrize(("version", "expected"), [(vllm.__version__, ["off"]), ("0.37.0", [])])
def test_off_still_reads_converted_checkpoints_on_a_tested_vllm(installs, monkeypatch, version, expected):
    monkeypatch.setenv("VLLM_CK_MOE", "off")
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.setattr(loading, "install", lambda: installs.append("off"))
    vllm_ck_moe.register()
    assert installs == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("VLLM_CK_MOE", "1", "must be auto, require or off, not '1'"),
        ("VLLM_CK_MOE_PACK", "yes", "must be 0 or 1, not 'yes'"),
        ("VLLM_CK_MOE_CONFIGS", "no/such/folder", "is not a folder"),
    ],
)
def test_a_bad_setting_stops_start_up(installs, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        vllm_ck_moe.register()


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "0.360.0", "dev"])
def test_an_untested_vllm_is_left_alone_or_refused(installs, monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    vllm_ck_moe.register()
    assert not installs
    monkeypatch.setenv("VLLM_CK_MOE", "require")
    with pytest.raises(RuntimeError, match=f"vLLM {version} is installed"):
        vllm_ck_moe.register()


def test_settings_are_in_the_compile_cache_key_even_when_off(installs, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CK_MOE", "off")
    vllm_ck_moe.register()
    off = envs.compile_factors()
    monkeypatch.setenv("VLLM_CK_MOE", "require")
    monkeypatch.setenv("VLLM_CK_MOE_CONFIGS", str(tmp_path))
    on = envs.compile_factors()
    assert {name for name in on if on[name] != off[name]} == {"VLLM_CK_MOE", "VLLM_CK_MOE_CONFIGS"}
    assert "VLLM_CK_MOE_PACK" in off


def test_an_upgrade_changes_the_compile_cache_key(installs, monkeypatch):
    factors = []
    for release in ("1.0", "1.1"):
        monkeypatch.setattr(vllm_ck_moe.metadata, "version", {"vllm-ck-moe": release}.get)
        vllm_ck_moe.register()
        factors.append(envs.compile_factors())
    assert factors[0] != factors[1]


def test_the_folder_of_tables_may_start_with_a_tilde(installs, monkeypatch, tmp_path):
    (tmp_path / "tables").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("VLLM_CK_MOE_CONFIGS", "~/tables")
    vllm_ck_moe.register()
    assert envs.VLLM_CK_MOE_CONFIGS == "~/tables"


def test_override_nests_and_ends(installs):
    with settings.override_mode("off"):
        with settings.override_mode("require"):
            assert settings.current_mode() == "require"
        assert settings.current_mode() == "off"
    assert settings.current_mode() == "auto"


def test_the_entry_point_imports_nothing_heavy():
    code = "import sys, vllm_ck_moe; print(*{'torch', 'triton', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
