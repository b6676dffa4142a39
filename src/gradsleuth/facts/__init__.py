"""The plain typed data that the other packages exchange. It holds no tensors and needs only the standard library.

A rule subscribes to subclasses of `Fact`, and each of those says when it is published. A *step* is one outermost
backward pass, and an *update* is one optimizer step. Start with `loop` (every step), `data` (steps whose model calls
are traced), `measurements` (steps on which gradients and weights are read) and `tape` (steps on which every operator is
recorded).

A field that is named `site` or ends in `_at` is a line of the user's code, or None if that line is not known.
"""
