"""What runs a plan: the protocol, lowering, and the reference, CPU and OpenCL backends.

The words that this package uses:

- A *task* is an op with its *extent*: all the rows of the pass, or only the chosen ones, which are
those that get logits.
- A *wave* is tasks that the threads do together, with a barrier after them.
- A *segment* is the waves that run in one native call, up to the next site at which the pass stops.
- A *look* is a value that the driver reads or writes between segments.
- A *session* holds one caller's caches and working memory. A backend itself never changes.
"""
