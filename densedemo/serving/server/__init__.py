"""The model server, which speaks TensorFlow Serving's protocol.

A request comes in through `rest.py` or `rpc.py`, and both hand it to `service.py`. That checks it, and queues
it in `batching.py` for the `Model` that `versions.py` has loaded.
"""
