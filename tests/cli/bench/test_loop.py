from cafm.cli.bench import loop


def test_a_players_first_step_is_left_out(monkeypatch):
    durations = iter([100, 1, 1, 1, 100, 1, 1])  # D compiles at step 0, and G at step 4

    def seconds(work, device):
        work()
        return next(durations)

    monkeypatch.setattr(loop, "seconds", seconds)
    result = loop.run("MLP", batch=2, steps=3, overrides=["MLP.width=8", "Alternating.ratio=4"])
    assert result["bare_seconds"] == 1 and not list(durations)
