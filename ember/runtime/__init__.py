"""Runs plans on a backend: the driver, its listeners, and the packing of prompts into passes.

The words that this package uses:

- A *row* is one token of one sequence. The *chosen* rows are those that get logits.
- A *span* is the tokens that one step appends to one sequence.
- A *step* is a whole prefill or one decode. It runs as one or more *passes* of the plan.
- A *branch* is a run of rows that is computed once, for all the spans that start with it.
- A *listener* is told of sites during a pass. At a *stop* the pass waits, so that the values can be
changed. A *tap* only reads them, when the pass next pauses.
- A *given* value is one that the caller supplies, for a plan that starts at a site.
"""
