"""Runs some of a plan's layers on an OpenCL device. Importing any module of it needs pyopencl."""
