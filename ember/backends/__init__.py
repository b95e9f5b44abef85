"""What runs a plan: the protocol, lowering, and the reference, CPU and OpenCL backends."""
