from dataclasses import replace

from jagslite.planner import planner


def override_config(monkeypatch, **fields):
    monkeypatch.setattr(planner, "DEFAULT_CONFIG", replace(planner.DEFAULT_CONFIG, **fields))
