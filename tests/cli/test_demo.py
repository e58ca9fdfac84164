from megatron_lite.cli import demo, main


def test_a_run_that_logs_no_loss_ends_the_demo_with_a_notice(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_documents", lambda: [b"high tide"])
    monkeypatch.setattr(demo.subprocess, "call", lambda command: 0)  # As under --dry-run, it writes nothing.
    assert main(["demo", "--folder", str(tmp_path), "--dry-run"]) == 0
    assert "logged no loss" in capsys.readouterr().err


def test_the_demo_refuses_zero_ranks_before_it_writes(tmp_path, capsys):
    assert main(["demo", "--folder", str(tmp_path / "run"), "--ranks", "0"]) == 2
    assert "--ranks is 0" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
