"""Each mistake in a plug-in gets one error that says what to do."""

import pytest

from megatron_lite.architecture import registry
from megatron_lite.cli import main
from tests.jobs import LLAMA

HEADER = "from dataclasses import dataclass\nimport torch\nfrom megatron_lite.plugin import *\n"
SPEC = "@dataclass(frozen=True, kw_only=True)\nclass Spec(SublayerSpec):\n    "
LAYER = "\n@register_mixer('mine', Spec)\nclass Mine(Mixer):\n    "
IDENTITY = f"{LAYER}def forward(self, x): return x"
MISTAKES = {
    "1 / 0": "line 4: ZeroDivisionError",
    "def (": "SyntaxError",
    "import not_installed_anywhere": "No module named 'not_installed_anywhere'",
    "@register_mixer\nclass Mine(Mixer): pass": "A mixer needs a name",
    "@register_mixer('attention')\nclass Mine(Mixer): pass": "has a mixer named attention already",
    "@register_mixer('My Layer')\nclass Mine(Mixer): pass": "Use lower-case letters",
    "@register_mixer('mine')\nclass Mine(torch.nn.Module): pass": "Derive it from",
    "@register_mixer('mine')\nclass Mine(FeedForward): pass": "Attention or Mixer",
    "class Mine(Attention):\n    def forward(self, x): return x": "must leave __init__ and forward alone",
    "class Mine(Mixer):\n    def __init__(self): pass": "Make its weights in setup",
    f"class Spec(SublayerSpec):\n    taps: int = option(1, ''){IDENTITY}": "Put @dataclass",
    f"{SPEC}lr: float = option(1.0, ''){IDENTITY}": "the flag --lr, which is taken",
    f"{SPEC}taps: dict = option(None, ''){IDENTITY}": "cannot be a flag",
    f"{SPEC}taps: int{IDENTITY}": "Spec.taps is not one of the model's architecture settings",
    f"{SPEC}hidden_dropout: float = 0.0{IDENTITY}": "read a setting of the run from the module's config",
    f"{SPEC}cannot_split = 'cp'{IDENTITY}": "Make it a tuple",
    f"{SPEC}pass{LAYER}def forward(self, x): return x, None": "but it returned a tuple",
    f"{SPEC}pass{LAYER}def setup(self): self.add_column('spec', 4, 4)": "cannot call a weight 'spec'",
}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_KINDS", dict(registry._KINDS))


def train(flags):
    return main(f"train {LLAMA} --mock-data --train-iters 1 --peak-tflops 1 {flags}".split())


@pytest.mark.parametrize(("code", "message"), MISTAKES.items(), ids=MISTAKES.values())
def test_a_mistake_in_the_file(tmp_path, capsys, code, message):
    (tmp_path / "mine.py").write_text(HEADER + code)
    assert train(f"--plugin {tmp_path}/mine.py --mixer mine") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["absent.py", "absent_module", "some/folder"])
def test_a_plug_in_that_is_not_there(capsys, name):
    assert train(f"--plugin {name}") == 2
    assert "no such .py file, and no such module" in capsys.readouterr().err


def test_a_settings_file_never_runs_a_plug_in(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(f"open('{tmp_path}/ran', 'w')")
    (tmp_path / "job.yaml").write_text(f"plugin: {tmp_path}/mine.py")
    assert train(f"--config {tmp_path}/job.yaml") == 2
    assert "Give --plugin on the command line" in capsys.readouterr().err and not (tmp_path / "ran").exists()
