"""Execution of chains: iterations, monitors, threads and executors."""
