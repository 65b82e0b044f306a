"""The benchmarks behind `bitkiln bench`, which is their only public interface.

Each device's module has `run(arguments)`.
"""
