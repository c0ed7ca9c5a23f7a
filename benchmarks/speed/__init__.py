"""The workloads and the contenders of ``benchmarks/run.py``."""
