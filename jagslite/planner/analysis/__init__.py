"""Structural analyses of a log density that several planner rules use."""
