"""The planner: an ordered list of rules that assign each unknown node to a sampler."""
