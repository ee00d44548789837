import logging

from layershift.cli.terminal import Terminal

MIB = 1 << 20


def test_a_log_gets_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    with Terminal() as terminal:
        for done in range(1001):
            terminal.progress("Loading [b]", done * MIB, 1000 * MIB)
        logging.getLogger("layershift.files").warning("Mind %s.", "this")
    out, err = capsys.readouterr()
    assert out.splitlines() == [f"Loading [b]: {n}% of 1,000.0 MiB" for n in range(0, 101, 25)]
    assert err == "warning: Mind this.\n"


def test_a_terminal_gets_a_bar_and_its_cursor_back(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with Terminal() as terminal:
        terminal.progress("Loading [b]", MIB, 2 * MIB)
    out = capsys.readouterr().out
    assert "Loading [b]" in out and "1.0/2.0 MiB" in out
    assert out.rindex("\x1b[?25h") > out.rindex("\x1b[?25l")
